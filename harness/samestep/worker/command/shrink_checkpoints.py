"""The tiny checkpoints of one check, which all its ranks and runs share."""

from __future__ import annotations

import fcntl
import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path


def written_once(folder: Path, key: str, write: Callable[[Path], None]) -> Path:
    """Return the checkpoint that `key` describes. The first process to ask has `write` fill it, and others wait."""
    target = folder / f"tiny-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    folder.mkdir(parents=True, exist_ok=True)
    with target.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            draft = target.with_suffix(".draft")
            shutil.rmtree(draft, ignore_errors=True)  # its writer failed or was stopped
            draft.mkdir()
            write(draft)
            draft.rename(target)
    return target
