"""The package sources that pip is set up with. uv reads none of pip's settings, so they are carried over."""

from __future__ import annotations

import configparser
import contextlib
import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from samestep.errors import CannotRun


@dataclass(frozen=True)
class Sources:
    """The indexes, folders of wheels and certificates that packages are fetched with."""

    index: str | None = None
    extra_indexes: tuple[str, ...] = ()
    find_links: tuple[str, ...] = ()
    trusted_hosts: tuple[str, ...] = ()
    certificates: str | None = None
    no_index: bool = False

    def adding(self, other: Sources) -> Sources:
        """These sources with those that a requirements file names."""
        return replace(
            self,
            index=other.index or self.index,
            extra_indexes=(*self.extra_indexes, *other.extra_indexes),
            find_links=(*self.find_links, *other.find_links),
        )

    def uv_arguments(self) -> list[str]:
        arguments = [f"--default-index={self.index}"] if self.index else []
        # Like pip, take the best release from any index.
        arguments += ["--index-strategy=unsafe-best-match"] if self.extra_indexes else []
        arguments += [f"--index={url}" for url in self.extra_indexes]
        arguments += [f"--find-links={place}" for place in self.find_links]
        arguments += [f"--allow-insecure-host={host}" for host in self.trusted_hosts]
        return arguments + (["--no-index"] if self.no_index else [])

    def may_hold_undated(self, requirement: Requirement) -> bool:
        """Whether a `find-links` place could meet the requirement. A remote place is left for uv to ask."""
        if any("://" in place and not place.startswith("file:") for place in self.find_links):
            return True
        for file in (file for place in self.find_links for file in Path(place.removeprefix("file://")).glob("*.whl")):
            with contextlib.suppress(InvalidWheelFilename):
                name, version, *_ = parse_wheel_filename(file.name)
                if name == requirement.name and requirement.specifier.contains(version, prereleases=True):
                    return True
        return False

    def uv_environment(self) -> dict[str, str]:
        return {"SSL_CERT_FILE": self.certificates} if self.certificates else {}


def pip_sources() -> Sources:
    settings = _pip_settings()
    uv_index = os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL")
    places = settings.get("find-links", "").split()
    return Sources(
        index=uv_index or settings.get("index-url"),
        extra_indexes=tuple(settings.get("extra-index-url", "").split()),
        # pip passes over a missing folder, where uv would stop.
        find_links=tuple(place for place in places if "://" in place or Path(place).exists()),
        trusted_hosts=tuple(settings.get("trusted-host", "").split()),
        certificates=settings.get("cert"),
        no_index=settings.get("no-index", "").lower() in ("1", "true", "yes", "on"),
    )


def _pip_settings() -> dict[str, str]:
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(_config_files(), encoding="utf-8")
    except (configparser.Error, UnicodeDecodeError) as error:
        raise CannotRun(f"cannot read pip's settings: {error}") from None
    written = [item for section in ("global", "install") if section in parser for item in parser.items(section)]
    exported = [(name[4:], value) for name, value in os.environ.items() if name.startswith("PIP_") and value]
    return {name.lower().replace("_", "-"): value for name, value in (*written, *exported)}


def _config_files() -> list[Path]:
    """Return pip's config files in pip's order, in which later files win."""
    chosen = os.environ.get("PIP_CONFIG_FILE")
    if chosen == os.devnull:
        return []
    home = Path.home()
    system = [Path(folder, "pip") for folder in os.environ.get("XDG_CONFIG_DIRS", "/etc/xdg").split(":")]
    user = [
        home / ".pip",
        home / "Library/Application Support/pip",
        Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config", "pip"),
    ]
    folders = [*system, Path("/etc"), *([] if chosen and Path(chosen).exists() else user), Path(sys.prefix)]
    return [folder / "pip.conf" for folder in folders] + ([Path(chosen)] if chosen else [])
