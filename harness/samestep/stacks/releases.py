"""A package's releases and their dates, from the package index."""

from __future__ import annotations

import datetime
import functools
from dataclasses import dataclass

import pypi_simple
import requests
from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

from samestep.credentials import reveal
from samestep.errors import CannotRun, UsageError
from samestep.stacks.index import Sources


@dataclass(frozen=True)
class Release:
    """One version of a package on the index."""

    version: Version
    #: The day of the upload, or None where the index records no upload times.
    day: datetime.date | None
    yanked: bool


@functools.cache
def list_releases(package: str, sources: Sources) -> tuple[Release, ...]:
    """Return the releases of a package, oldest version first."""
    files: dict[Version, list[pypi_simple.DistributionPackage]] = {}
    for file in _files(package, sources):
        try:
            files.setdefault(Version(file.version or ""), []).append(file)
        except InvalidVersion:
            continue
    if not files:
        raise UsageError(f"the package index has no package named {package!r}")
    return tuple(
        Release(
            version,
            min((file.upload_time.date() for file in files[version] if file.upload_time), default=None),
            all(file.is_yanked for file in files[version]),
        )
        for version in sorted(files)
    )


def newest_match(requirement: Requirement, sources: Sources) -> Release:
    releases = list_releases(requirement.name, sources)
    matching = set(requirement.specifier.filter(release.version for release in releases))
    if not matching:
        raise UsageError(f"no release matches {requirement}; the nearest are {_nearest(requirement, releases)}")
    return max(
        (release for release in releases if release.version in matching), key=lambda r: (not r.yanked, r.version)
    )


def _nearest(requirement: Requirement, releases: tuple[Release, ...]) -> str:
    try:
        wanted = Version(next(iter(requirement.specifier)).version.removesuffix(".*"))
    except (StopIteration, InvalidVersion):
        wanted = releases[-1].version
    below = [release.version for release in releases if release.version <= wanted]
    above = [release.version for release in releases if release.version > wanted]
    return ", ".join(map(str, below[-2:] + above[:2]))


def _files(package: str, sources: Sources) -> list[pypi_simple.DistributionPackage]:
    indexes = [sources.index or pypi_simple.PYPI_SIMPLE_ENDPOINT, *sources.extra_indexes]
    files: list[pypi_simple.DistributionPackage] = []
    for index in (url for url in indexes if url.startswith("http")):
        session = requests.Session()
        session.verify = sources.certificates or True
        try:
            with pypi_simple.PyPISimple(reveal(index), session=session) as client:
                files += client.get_project_page(package, timeout=30).packages
        except pypi_simple.NoSuchProjectError:
            continue
        except (OSError, ValueError) as error:
            raise CannotRun(f"cannot reach the package index {index} ({type(error).__name__})") from None
    return files
