"""Requirements that name a git repository: which commit they mean, and where it left a release."""

from __future__ import annotations

import subprocess
from dataclasses import dataclass
from pathlib import Path

from samestep.errors import CannotRun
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
    # The second pattern follows an annotated tag to its commit.
    listing = _git(None, "ls-remote", "--", address, revision, f"{revision}^{{}}")
    commits = {name: sha for sha, name in map(str.split, listing.splitlines())}
    for name in (f"refs/heads/{revision}", f"refs/tags/{revision}^{{}}", f"refs/tags/{revision}", revision):
        if name in commits:
            return requirement.replace(parts[0], f"git+{address}@{commits[name]}{parts['fragment'] or ''}")
    raise CannotRun(f"{address} has no branch or tag {revision!r}")


def fork_point(repository: Repository, revision: str, version: str) -> str:
    """The last commit that `revision` shares with a release, whose tag is often on a branch of its own."""
    [tip], _ = repository.between(revision, revision)
    clone = repository.checkout(tip)
    tags = _git(clone, "tag", "--list", f"v{version}", version).split()
    if not tags:
        raise CannotRun(f"the repository has no tag v{version} or {version} to search from")
    return _git(clone, "merge-base", f"refs/tags/{tags[0]}", tip.sha)


def _git(folder: Path | None, *arguments: str) -> str:
    command = ["git", *([f"--git-dir={folder / '.git'}"] if folder else []), *arguments]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout.strip()
    except subprocess.CalledProcessError as error:
        raise CannotRun(f"git {arguments[0]} failed: {error.stderr.strip() or 'no result'}") from None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CannotRun(f"cannot run git: {error}") from None
