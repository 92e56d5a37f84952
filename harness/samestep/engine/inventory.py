"""What the cache holds, and removing it."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from samestep.host.cache import cache_root, try_exclusive_use
from samestep.stacks.build import MANIFEST

#: The cache's folders, and what their entries are called.
_KINDS = {
    "stacks": "stacks",
    "runs": "results",
    "searches": "searches",
    "repositories": "sources",
    "checkouts": "sources",
    "hub": "downloads",
    "compiled": "compiled code",
}


@dataclass(frozen=True)
class Entry:
    kind: str
    path: Path
    description: str
    #: Seconds since the epoch.
    last_used: float
    #: In bytes: of all its files, and of those that nothing else links to, which is what removing it frees.
    size: int
    own_size: int


def list_entries() -> list[Entry]:
    entries = []
    for folder, kind in _KINDS.items():
        for path in sorted((cache_root() / folder).glob("*")):
            if path.is_dir() or kind == "searches":
                with contextlib.suppress(FileNotFoundError):  # another process is pruning
                    entries.append(Entry(kind, path, _description(path), path.stat().st_mtime, *_sizes(path)))
    return entries


def remove(entry: Entry) -> bool:
    """False if a running process uses it. For anything but a stack, that is any process that is running cases."""
    with try_exclusive_use(entry.path if entry.kind == "stacks" else cache_root() / "runs") as is_free:
        if is_free and entry.path.is_dir():
            (entry.path / MANIFEST).unlink(missing_ok=True)  # first, so that a half-removed stack is no stack
            shutil.rmtree(entry.path, ignore_errors=True)
        elif is_free:
            entry.path.unlink(missing_ok=True)
        return is_free


def _description(path: Path) -> str:
    try:
        return str(json.loads((path / MANIFEST).read_text(encoding="utf-8"))["description"])
    except (OSError, ValueError, KeyError, TypeError):
        return "unfinished" if path.parent.name == "stacks" else ""


def _sizes(path: Path) -> tuple[int, int]:
    paths = [Path(parent, name) for parent, _, names in os.walk(path) for name in names] if path.is_dir() else [path]
    files = [file.lstat() for file in paths]
    return sum(file.st_size for file in files), sum(file.st_size for file in files if file.st_nlink == 1)
