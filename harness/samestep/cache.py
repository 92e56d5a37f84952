"""Where samestep keeps stacks and runs."""

from __future__ import annotations

import os
from pathlib import Path

from samestep.errors import CannotRun


def cache_root() -> Path:
    chosen = os.environ.get("SAMESTEP_CACHE")
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return (Path(chosen).expanduser() if chosen else home / "samestep").resolve()


def cache_folder(name: str) -> Path:
    folder = cache_root() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CannotRun(
            f"cannot make {folder}: {error.strerror}. Set SAMESTEP_CACHE to a folder that you can write to"
        ) from None
    return folder
