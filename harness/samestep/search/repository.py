"""A private copy of a git repository. The user's own work tree and refs are only ever read."""

from __future__ import annotations

import datetime
import hashlib
import shutil
from dataclasses import dataclass
from pathlib import Path

import filelock

from samestep.credentials import hide_in_urls
from samestep.errors import CannotRun, UsageError
from samestep.host.cache import cache_folder
from samestep.host.git import git
from samestep.host.paths import typed_path


@dataclass(frozen=True)
class Commit:
    """One commit that a search may probe."""

    sha: str
    day: datetime.date
    subject: str


class Repository:
    """A copy of a git repository in the cache, from which commits are listed and checked out."""

    def __init__(self, address: str) -> None:
        local = typed_path(address)
        if not local.exists() and ":" not in address:
            raise UsageError(f"--repo: there is no folder {address}")
        self._address = str(local.resolve()) if local.exists() else hide_in_urls(address.removeprefix("git+"))
        self._copy = cache_folder("repositories") / hashlib.sha256(self._address.encode()).hexdigest()[:16]
        error = UsageError if local.exists() else CannotRun
        with filelock.FileLock(self._copy.with_suffix(".lock")):
            git(self._copy.parent, "init", "--bare", "--quiet", str(self._copy))
            refs = ("+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*", "+HEAD:refs/origin-head")
            git(self._copy, "fetch", "--quiet", "--prune", "--update-shallow", "--", self._address, *refs, error=error)
            git(self._copy, "update-ref", "--no-deref", "HEAD", "refs/origin-head")
        # Names such as origin/main mean something only in the user's own clone.
        self._names_from = local if local.exists() else self._copy

    def between(self, start: str, end: str) -> tuple[list[Commit], bool]:
        """A chain of commits from the older end to the newer, and whether `start` is the newer."""
        first, last = self._resolve(start), self._resolve(end)
        base = git(self._copy, "merge-base", first, last, error=UsageError)
        if base not in (first, last):
            raise UsageError(f"neither of {start} and {end} descends from the other; they part at {base[:12]}")
        older, newer = (first, last) if base == first else (last, first)
        listing = git(self._copy, "rev-list", "--ancestry-path", "--parents", f"{older}..{newer}")
        parents = {sha: rest for sha, *rest in map(str.split, listing.splitlines())}
        chain = [newer]
        while chain[-1] != older:  # along first parents, wherever they lead to the older end
            chain.append(next(parent for parent in parents[chain[-1]] if parent in parents or parent == older))
        log = git(self._copy, "log", "--no-walk=unsorted", "--stdin", "--format=%H %ct %s", stdin="\n".join(chain))
        return [_commit(line) for line in reversed(log.split("\n"))], base != first

    def checkout(self, commit: Commit) -> Path:
        folder = cache_folder("checkouts") / commit.sha
        with filelock.FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                partial = folder.with_suffix(".partial")
                shutil.rmtree(partial, ignore_errors=True)
                # A clone and not an archive: some packages take their version from git.
                git(folder.parent, "clone", "--quiet", "--no-checkout", str(self._copy), str(partial))
                git(partial, "checkout", "--quiet", "--detach", commit.sha)
                partial.rename(folder)
        return folder

    def _resolve(self, name: str) -> str:
        try:
            sha = git(self._names_from, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
        except CannotRun:
            raise UsageError(f"{self._address} has no commit, branch or tag {name!r}") from None
        if self._names_from != self._copy:
            git(self._copy, "fetch", "--quiet", "--update-shallow", "--", self._address, sha)
        return sha


def _commit(line: str) -> Commit:
    sha, seconds, subject = f"{line} ".split(" ", 2)
    return Commit(sha, datetime.datetime.fromtimestamp(int(seconds), datetime.timezone.utc).date(), subject.strip())
