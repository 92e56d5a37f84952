"""Requirements as users give them: a pin, a range, a git URL or a local checkout."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from samestep.credentials import hide_in_urls
from samestep.host.paths import typed_path

BUILD_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
GIT_URL = re.compile(r"git\+(?P<address>\w+://[^/]*/[^@#]*)(?:@(?P<revision>[^#]+))?(?P<fragment>#.*)?")
COMMIT_SHA = re.compile(r"[0-9a-f]{7,40}")
_NAMED_URL = re.compile(r"([A-Za-z0-9][\w.-]*)(\[[^\]]*\])?\s*@\s*(\w[\w+]*://.+)")
_URL = re.compile(r"\w[\w+]*://\S+")


def normalize_requirement(text: str, folder: Path) -> str:
    """Return the one spelling of a requirement. A path, relative to `folder`, becomes a file URL.

    Credentials are masked from here on, and revealed only to git and uv.
    """
    text = hide_in_urls(text.strip())
    if _NAMED_URL.fullmatch(text) or _URL.fullmatch(text):
        is_bare_repository = text.endswith(".git") and "git+" not in text and _URL.fullmatch(text)
        return f"git+{text}" if is_bare_repository else text
    if text.startswith((".", "~")) or "/" in text or text.endswith(".whl"):
        location, extras = _split_extras(text)
        path = (folder / typed_path(location)).resolve()
        if not (path.is_file() or any((path / name).is_file() for name in BUILD_FILES)):
            raise ValueError(f"{path} is neither a package file nor a folder with {' or '.join(BUILD_FILES[:2])}")
        return f"{package_name(path.as_uri())}{extras} @ {path.as_uri()}" if extras else path.as_uri()
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        raise ValueError(f"{text!r} is not a requirement; write it like trl==1.12.0, or give a URL or a path") from None
    requirement.name = canonicalize_name(requirement.name)
    return str(requirement)


def _split_extras(text: str) -> tuple[str, str]:
    found = re.search(r"\[[\w,. -]+\]$", text)
    return (text[: found.start()], found[0]) if found else (text, "")


def url_extras(requirement: str) -> str:
    """Return the extras of a requirement that is a URL, with their brackets, or nothing."""
    named = _NAMED_URL.fullmatch(requirement)
    return (named and named[2]) or ""


def requirement_url(requirement: str) -> str | None:
    named = _NAMED_URL.fullmatch(requirement)
    return named[3] if named else requirement if _URL.fullmatch(requirement) else None


def local_path(requirement: str) -> Path | None:
    url = requirement_url(requirement)
    return Path(unquote(urlsplit(url).path)) if url and url.startswith("file:") else None


def package_name(requirement: str) -> str:
    """Return the name of a requirement's package.

    For a bare URL or path, that is the name that its build files declare, or else its last part.
    """
    if named := _NAMED_URL.fullmatch(requirement):
        return canonicalize_name(named[1])
    if not _URL.fullmatch(requirement):
        return canonicalize_name(Requirement(requirement).name)
    path = local_path(requirement)
    for file in (path / name for name in BUILD_FILES) if path else ():
        text = file.read_text(encoding="utf-8", errors="replace") if file.is_file() else ""
        if declared := re.search(r"""^\s*name\s*=\s*["']?([\w.-]+)["']?,?\s*$""", text, re.MULTILINE):
            return canonicalize_name(declared[1])
    last = unquote(urlsplit(requirement).path).partition("@")[0].rstrip("/").rpartition("/")[2]
    return canonicalize_name(re.split(r"-\d|\.git$", last)[0])


def requirement_label(requirement: str) -> str:
    if requirement_url(requirement):
        return package_name(requirement)
    return requirement.replace("==", "").replace("<", "_below").replace(">=", "_from")


def overlay(base: Iterable[str], overrides: Iterable[str]) -> tuple[str, ...]:
    """Join two sets of requirements. Where both name a package, `overrides` wins."""
    return tuple(item for items in (_by_package(base) | _by_package(overrides)).values() for item in items)


def _by_package(requirements: Iterable[str]) -> dict[str, list[str]]:
    """The last requirement of a package counts, but those with markers are alternatives, as in a lock file."""
    groups: dict[str, list[str]] = {}
    for requirement in requirements:
        name = package_name(requirement)
        alternatives = [other for other in groups.get(name, ()) if ";" in other and ";" in requirement]
        groups[name] = list(dict.fromkeys([*alternatives, requirement]))
    return groups
