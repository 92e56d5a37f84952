"""What a requirements file or a lock file lists.

`uv add --frozen` reads requirements without resolving them, so a built stack still needs no network. It would drop
constraints and indexes, and let a nested file's range replace a pin, so the lines that name those are followed here.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import uv

from samestep.credentials import hide_in_urls
from samestep.errors import UsageError
from samestep.host.paths import typed_path
from samestep.scenario.document import read_text
from samestep.stacks.index import pip_sources

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

#: A lock with every hash is far larger than a scenario.
_MAX_BYTES = 32 << 20
_OPTION = re.compile(
    r"[ \t]*(?P<name>-[rcif]|--(?:requirement|constraint|index-url|extra-index-url|find-links))[ \t=]*"
    r"""(?P<quote>["']?)(?P<value>\S.*?)(?P=quote)(?:\s+#.*)?\s*"""
)
_SHORT_NAMES = {"--requirement": "-r", "--constraint": "-c", "--index-url": "-i", "--find-links": "-f"}
#: `pip freeze` writes a checkout this way, which uv takes only as an ordinary git requirement.
_EDITABLE_GIT = re.compile(r"^\s*(?:-e|--editable)[ \t=]*(?=git\+)")
#: It writes a local project with its whole path, which uv refuses if that is on another machine.
_EDITABLE_PATH = re.compile(r"\s*(?:-e|--editable)[ \t=]*(?:file://)?(?P<path>/[^#\[]*[^#\[\s]).*")
_BUILD_OPTION = re.compile(r"""\s--(?:config-settings?|global-option|install-option)[ \t=]+(?:"[^"]*"|'[^']*'|\S)+""")
_CONTINUED = re.compile(r"^(?![ \t]*#)(.*)\\\r?\n", re.MULTILINE)
_EMPTY_PROJECT = '[project]\nname = "samestep-listing"\nversion = "0"\nrequires-python = ">=3.10"\n'


@dataclass
class Listing:
    """The entries of a file and of the files that it names. Credentials in them are masked."""

    requirements: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    index: str | None = None
    extra_indexes: list[str] = field(default_factory=list)
    find_links: list[str] = field(default_factory=list)


def read_listing(path: Path) -> Listing:
    listing, text = Listing(), read_text(path, _MAX_BYTES)
    if path.name == "uv.lock":
        exported = _uv(["export", "--frozen", "--no-hashes", "--no-emit-project"], path, path.parent)
        listing.requirements = _parsed(exported, path, path.parent)
    elif path.name.startswith("pylock.") and path.suffix == ".toml":
        listing.requirements = _parsed("\n".join(_locked(text, path)), path, path.parent)
    elif path.suffix == ".toml":
        raise UsageError(f"{path} is no lock file; to install a project, give its folder")
    elif path.name in ("poetry.lock", "pdm.lock", "Pipfile.lock", "pixi.lock"):
        raise UsageError(f"uv cannot read {path}; export it as a requirements file first")
    else:
        _follow(text, (path,), listing.requirements, listing)
    return listing


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, _MAX_BYTES))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path}: {error}") from None


def _follow(text: str, chain: tuple[Path, ...], entries: list[str], listing: Listing) -> None:
    """`chain` leads from the first file to the one that holds `text`."""
    path, lines = chain[-1], []
    for line in _CONTINUED.sub(r"\1", text).splitlines():
        if not (option := _OPTION.fullmatch(line)):
            lines.append(_as_uv_takes_it(line))
            continue
        name, value = (
            _SHORT_NAMES.get(option["name"], option["name"]),
            hide_in_urls(os.path.expandvars(option["value"])),
        )
        place = value if "://" in value else str((path.parent / typed_path(value)).resolve())
        if name in ("-r", "-c"):
            if "://" in place:
                raise UsageError(f"{path} includes {place}; download that file, and name the copy")
            if (nested := Path(place)) not in chain:
                into = listing.constraints if name == "-c" else entries
                _follow(read_text(nested, _MAX_BYTES), (*chain, nested), into, listing)
        elif name == "-i":
            listing.index = place
        else:
            (listing.find_links if name == "-f" else listing.extra_indexes).append(place)
    entries += _parsed("\n".join(lines), path, Path.cwd())


def _as_uv_takes_it(line: str) -> str:
    if (editable := _EDITABLE_PATH.fullmatch(line)) and not (place := Path(unquote(editable["path"]))).exists():
        name = "-".join(re.findall("[A-Za-z0-9]+", place.name)) or "project"
        return f"{name} @ {place.as_uri()}"
    return _BUILD_OPTION.sub("", _EDITABLE_GIT.sub("", line))


def _parsed(text: str, path: Path, folder: Path) -> list[str]:
    """The requirements in `text`, each with its name. Relative paths start at `folder`."""
    with tempfile.TemporaryDirectory() as project:
        (file := Path(project, "pyproject.toml")).write_text(_EMPTY_PROJECT, encoding="utf-8")
        arguments = ["add", "--frozen", "--raw", "--no-workspace", f"--project={project}", "--requirements", "-"]
        _uv([*arguments, *pip_sources().uv_arguments()], path, folder, text)
        return list(
            map(hide_in_urls, tomllib.loads(file.read_text(encoding="utf-8"))["project"].get("dependencies", ()))
        )


def _uv(arguments: list[str], path: Path, folder: Path, text: str = "") -> str:
    done = subprocess.run(
        [uv.find_uv_bin(), *arguments, "--quiet", f"--python={sys.executable}"],
        cwd=folder,
        env={**os.environ, **pip_sources().uv_environment(), "NO_COLOR": "1"},
        input=text,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode:
        cause = re.sub(r" in `-`( at position \d+)?", "", done.stderr.strip().removeprefix("error: "))
        raise UsageError(f"{path}: {cause}")
    return done.stdout


def _locked(text: str, path: Path) -> list[str]:
    """A pylock.toml as requirements. uv would only install such a file as a whole."""
    try:
        packages = tomllib.loads(text)["packages"]
        return [" ; ".join(filter(None, [_locked_requirement(each), each.get("marker")])) for each in packages]
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path}: not a valid lock file: {error!r}") from None


def _locked_requirement(package: dict[str, Any]) -> str:
    source = package.get("vcs") or package.get("directory") or package.get("archive")
    if not source:
        return f"{package['name']}=={package['version']}"
    place = source.get("url") or Path(".", source["path"]).as_posix()
    place = f"{source['type']}+{place}@{source['commit-id']}" if "vcs" in package else place
    inside = f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
    return f"{package['name']} @ {place if '://' in place or place.startswith('/') else f'./{place}'}{inside}"
