"""The lines along which a search can move: a package's releases, days, or a repository's commits."""

from __future__ import annotations

import datetime
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

from samestep.errors import UsageError
from samestep.search.repository import Commit, Repository
from samestep.stacks.index import pip_sources
from samestep.stacks.releases import list_releases, newest_match


@dataclass(frozen=True)
class Candidate:
    name: str
    #: Gives what to install. For a commit, that takes a checkout, so it is asked only of those that are probed.
    requirements: Callable[[], Sequence[str]]
    #: The day that packages without a pin follow.
    day: datetime.date | None
    #: A commit's subject.
    remark: str = ""


@dataclass(frozen=True)
class Line:
    """Candidates from one named end to the other."""

    #: release, day or commit.
    unit: str
    candidates: list[Candidate]
    #: It runs from newer to older.
    is_backwards: bool
    #: The package that moves. None where the whole stack does.
    package: str | None = None


def pinned(name: str, pins: Sequence[str], day: datetime.date | None) -> Candidate:
    return Candidate(name, lambda: pins, day)


def release_line(package: str, start: str, end: str) -> Line:
    sources = pip_sources()
    first, last = (newest_match(Requirement(f"{package}=={_version(text)}"), sources).version for text in (start, end))
    low, high = sorted((first, last))
    releases = [
        release
        for release in list_releases(package, sources)
        if release.version in (low, high) or (low < release.version < high and not release.version.is_prerelease)
    ]
    candidates = [pinned(str(release.version), [f"{package}=={release.version}"], release.day) for release in releases]
    return _line("release", candidates, first > last, package)


def day_line(start: str, end: str) -> Line:
    try:
        first, last = (datetime.date.fromisoformat(text) for text in (start, end))
    except ValueError:
        raise UsageError("give --package to search its releases, or both ends as dates written YYYY-MM-DD") from None
    days = [min(first, last) + datetime.timedelta(days) for days in range(abs((last - first).days) + 1)]
    return _line("day", [pinned(str(day), [], day) for day in days], first > last, None)


def commit_line(package: str, repository: Repository, start: str, end: str) -> Line:
    commits, is_backwards = repository.between(start, end)

    def candidate(commit: Commit) -> Candidate:
        return Candidate(
            commit.sha, lambda: [f"{package} @ {repository.checkout(commit).as_uri()}"], commit.day, commit.subject
        )

    return _line("commit", [candidate(commit) for commit in commits], is_backwards, package)


def _line(unit: str, oldest_first: list[Candidate], is_backwards: bool, package: str | None) -> Line:
    return Line(unit, oldest_first[::-1] if is_backwards else oldest_first, is_backwards, package)


def _version(text: str) -> Version:
    try:
        return Version(text)
    except InvalidVersion:
        raise UsageError(f"{text!r} is not a version; to search commits, give --repo") from None


def line_between(package: str | None, good: str, bad: str, repo: str | None) -> Line:
    """The commits of `repo`, or else the releases of `package`, or else the days between two ends."""
    if repo is None:
        return release_line(package, good, bad) if package else day_line(good, bad)
    if package is None:
        raise UsageError("--repo needs --package, the name under which the repository installs")
    return commit_line(package, Repository(repo), good, bad)
