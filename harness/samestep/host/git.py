"""The one place that runs git."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path

from samestep.credentials import reveal
from samestep.errors import CannotRun, SamestepError

#: git sets these for its hooks and for `git bisect run`, and they would point every command at the user's repository.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")


def git(
    folder: Path | None,
    *arguments: str,
    stdin: str = "",
    timeout: float | None = None,
    error: type[SamestepError] = CannotRun,
) -> str:
    """Run git in `folder` and return its output. A git that fails raises `error`."""
    environment = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
    command = ["git", *map(reveal, arguments)]
    try:
        done = subprocess.run(
            command, cwd=folder, env=environment, input=stdin.encode(), capture_output=True, timeout=timeout
        )
    except (OSError, subprocess.TimeoutExpired) as problem:
        raise CannotRun(f"cannot run git: {problem}") from None
    if done.returncode:
        raise error(f"git {arguments[0]} failed: {done.stderr.decode(errors='replace').strip() or 'no result'}")
    return done.stdout.decode(errors="replace").strip()


def remote_object(address: str, revision: str, *, to_commit: bool) -> str:
    """The id that a remote's branch or tag has now. `to_commit` follows an annotated tag to its commit."""
    listing = git(None, "ls-remote", "--", address, revision, f"{revision}^{{}}", timeout=120)
    ids = {name: sha for sha, name in map(str.split, listing.splitlines())}
    tag = f"refs/tags/{revision}"
    for name in (f"refs/heads/{revision}", tag + ("^{}" if to_commit else ""), tag, revision, f"refs/{revision}"):
        if name in ids:
            return ids[name]
    raise CannotRun(f"{address} has no branch or tag {revision!r}")
