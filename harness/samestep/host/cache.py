"""Where samestep keeps stacks and runs."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from samestep.errors import CannotRun
from samestep.host.paths import typed_path

_in_use: dict[Path, int] = {}


def cache_root() -> Path:
    chosen = os.environ.get("SAMESTEP_CACHE")
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return (typed_path(chosen) if chosen else home / "samestep").resolve()


def cache_folder(name: str) -> Path:
    folder = cache_root() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CannotRun(
            f"cannot make {folder}: {error.strerror}. Set SAMESTEP_CACHE to a folder that you can write to"
        ) from None
    return folder


def explain(error: OSError) -> str:
    """Return the error's text, with a remedy where the cache's disk is the likely cause."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES):
        return f"{error}. The cache is {cache_root()}; make room there, or set SAMESTEP_CACHE to another folder"
    return str(error)


def keep_in_use(folder: Path) -> None:
    """Protect a folder of the cache from pruning until this process ends."""
    if folder not in _in_use:
        with contextlib.suppress(OSError):  # in a read-only cache, nobody prunes either
            _in_use[folder] = os.open(folder.with_suffix(".use"), os.O_CREAT | os.O_RDONLY, 0o666)
            fcntl.flock(_in_use[folder], fcntl.LOCK_SH)


@contextlib.contextmanager
def try_exclusive_use(folder: Path) -> Iterator[bool]:
    with folder.with_suffix(".use").open("a") as marker:
        try:
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
        else:
            yield True
