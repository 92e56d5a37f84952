"""Requirements that name a git repository: which commit they mean, and where it left a release."""

from __future__ import annotations

from dataclasses import dataclass

from samestep.errors import CannotRun
from samestep.host.git import git, remote_object
from samestep.scenario.requirements import COMMIT_SHA, GIT_URL, local_path, requirement_url
from samestep.search.repository import Repository


@dataclass(frozen=True)
class GitSource:
    address: str
    revision: str


def git_source(requirement: str) -> GitSource | None:
    if (folder := local_path(requirement)) and (folder / ".git").exists():
        return GitSource(str(folder), "HEAD")
    parts = GIT_URL.fullmatch(requirement_url(requirement) or "")
    return GitSource(parts["address"], parts["revision"] or "HEAD") if parts else None


def at_current_commit(requirement: str) -> str:
    """A branch moves while a search runs, and every probe must mean the commit that failed."""
    parts = GIT_URL.fullmatch(requirement_url(requirement) or "")
    if not parts or COMMIT_SHA.fullmatch(parts["revision"] or ""):
        return requirement
    address, revision = parts["address"], parts["revision"] or "HEAD"
    commit = remote_object(address, revision, to_commit=True)
    return requirement.replace(parts[0], f"git+{address}@{commit}{parts['fragment'] or ''}")


def fork_point(repository: Repository, revision: str, version: str) -> str:
    """The last commit that `revision` shares with a release, whose tag is often on a branch of its own."""
    [tip], _ = repository.between(revision, revision)
    clone = repository.checkout(tip)
    tags = git(clone, "tag", "--list", f"v{version}", version).split()
    if not tags:
        raise CannotRun(f"the repository has no tag v{version} or {version} to search from")
    return git(clone, "merge-base", f"refs/tags/{tags[0]}", tip.sha)
