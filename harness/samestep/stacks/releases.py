"""A package's releases and their dates, from the package index."""

from __future__ import annotations

import datetime
import functools
import platform
from dataclasses import dataclass

import pypi_simple
import requests
from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version
from requests.adapters import HTTPAdapter, Retry

from samestep.credentials import reveal
from samestep.errors import CannotRun, UsageError
from samestep.stacks.index import Sources

#: The Pythons on which the pinned stacks install, and one for which old releases have wheels too.
PYTHONS, OTHER_PYTHON = ">=3.11,<3.15", "3.12"
_RETRY = Retry(
    total=3, backoff_factor=0.2, status_forcelist=(429, 500, 502, 503, 504), respect_retry_after_header=False
)


@dataclass(frozen=True)
class Release:
    """One version of a package on the index."""

    version: Version
    #: The day of the upload, or None where the index records no upload times.
    day: datetime.date | None
    yanked: bool
    #: The Pythons that it installs on.
    pythons: str = ""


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
            files[version][0].requires_python or "",
        )
        for version in sorted(files)
    )


def newest_release(package: str, sources: Sources, day: datetime.date | None = None) -> Release | None:
    """Return the release that pip would take by the bare name on that day, or today."""
    releases = (each for each in list_releases(package, sources) if not day or (each.day and each.day <= day))
    usable = (each for each in releases if not each.yanked and not each.version.is_prerelease and _suits_python(each))
    return max(usable, key=lambda release: release.version, default=None)


def _suits_python(release: Release) -> bool:
    try:
        own = platform.python_version()
        return SpecifierSet(release.pythons).contains(own if own in SpecifierSet(PYTHONS) else OTHER_PYTHON)
    except InvalidSpecifier:
        return True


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
    refusals: list[CannotRun] = []
    for index in (url for url in indexes if url.startswith("http")):
        session = requests.Session()
        session.verify = sources.certificates or True
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(max_retries=_RETRY))
        try:
            with pypi_simple.PyPISimple(reveal(index), session=session) as client:
                files += client.get_project_page(package, timeout=30).packages
        except pypi_simple.NoSuchProjectError:
            continue
        except (OSError, ValueError) as error:
            status = (
                error.response.status_code
                if isinstance(error, requests.HTTPError) and error.response is not None
                else None
            )
            problem = CannotRun(f"cannot reach the package index {index} ({status or type(error).__name__})")
            if status not in (401, 403):
                raise problem from None
            refusals.append(problem)  # torch's index answers so for each package that it lacks
    if refusals and len(refusals) == len(indexes):
        raise refusals[0]
    return files
