"""The requirements of the project in whose folder a command runs.

None of the project's own code runs here, since that would happen outside the sandbox. So the project is not installed:
its stack gets what it lists, and its folders on Python's path.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samestep.errors import UsageError
from samestep.scenario.requirements import BUILD_FILES, local_path, package_name
from samestep.stacks.files import RequirementsFile, from_listing
from samestep.stacks.listing import Listing, read_listing, read_toml
from samestep.stacks.stack import LIBRARIES

#: In the order in which they count. A lock says more than the ranges that it was made from.
_FILES = ("uv.lock", "pylock.toml", "pyproject.toml", "requirements.txt")
_OTHER_LOCKS = ("poetry.lock", "pdm.lock")


@dataclass(frozen=True)
class Project:
    """What a folder says that its code needs."""

    folder: Path
    #: None if only a build of the project would tell.
    file: RequirementsFile | None
    import_paths: tuple[str, ...]

    @property
    def programs(self) -> list[str]:
        """The programs that installing it would make."""
        content = read_toml(file) if (file := self.folder / "pyproject.toml").is_file() else {}
        tables = content.get("project", {}), content.get("tool", {}).get("poetry", {})
        return [name for table in tables for name in table.get("scripts", ())]

    @property
    def trains(self) -> bool:
        """Whether it asks for a library that is under test, so that the default stack would not be its own."""
        return self.file is not None and any(package_name(item) in LIBRARIES for item in self.file.packages)


def find_project(folder: Path) -> Project | None:
    """Return the project of `folder`, or that of the nearest folder above it in the same git repository."""
    upwards = [folder, *folder.parents]
    top = next((index for index, each in enumerate(upwards) if (each / ".git").exists()), 0)
    for place in upwards[: top + 1]:
        for path in (place / name for name in _FILES if (place / name).is_file()):
            try:
                listing = _declared(path) if path.name == "pyproject.toml" else read_listing(path)
                folders = [place, *_take_out_checkouts(listing)]
                if listing.requirements:
                    return Project(place, from_listing(path, listing), _import_paths(folders))
            except UsageError as error:
                raise UsageError(f"{error}; to do without that file, give --with FILE or --python PATH") from None
        if any((place / name).is_file() for name in BUILD_FILES):
            return Project(place, None, ())
    return None


def _declared(path: Path) -> Listing:
    """The dependencies of a pyproject.toml. The locks of Poetry and PDM hold every platform's, so they only limit."""
    content: dict[str, Any] = read_toml(path)
    listing = Listing(list(content.get("project", {}).get("dependencies", ())))
    for name, wanted in content.get("tool", {}).get("poetry", {}).get("dependencies", {}).items():
        if name != "python" and not (isinstance(wanted, dict) and wanted.get("optional")):
            listing.requirements.append(name + _as_range(wanted.get("version") if isinstance(wanted, dict) else wanted))
    for lock in (path.with_name(name) for name in _OTHER_LOCKS if path.with_name(name).is_file()):
        locked = [each for each in read_toml(lock).get("package", ()) if "source" not in each and "version" in each]
        releases = Counter(each["name"] for each in locked)
        listing.constraints += [f"{each['name']}=={each['version']}" for each in locked if releases[each["name"]] == 1]
    return listing


def _as_range(version: object) -> str:
    """Translate one of Poetry's versions, in which ^ keeps the first number that is not 0, and ~ the first two."""
    if not isinstance(version, str) or version == "*" or "|" in version:
        return ""
    if version[0] not in "^~" or version.startswith("~="):
        return f"=={version}" if version[0].isdigit() else version
    numbers = version[1:].strip().split(".")
    kept = 2 if version[0] == "~" else next((n for n, number in enumerate(numbers, 1) if number != "0"), len(numbers))
    return f">={version[1:]},=={'.'.join(numbers[:kept])}.*"


def _take_out_checkouts(listing: Listing) -> list[Path]:
    """Replace each local folder among the requirements by what it declares, and return those folders."""
    folders = {item: path for item in listing.requirements if (path := local_path(item)) and path.is_dir()}
    listing.requirements = [item for item in listing.requirements if item not in folders]
    for file in (folder / "pyproject.toml" for folder in folders.values()):
        listing.requirements += _declared(file).requirements if file.is_file() else []
    return list(folders.values())


def _import_paths(folders: list[Path]) -> tuple[str, ...]:
    """Where an editable install would find each package."""
    packaged = (folder for folder in folders if any((folder / name).is_file() for name in BUILD_FILES))
    return tuple(dict.fromkeys(str(each / "src" if (each / "src").is_dir() else each) for each in packaged))
