"""Sharing compiled modules between stacks.

uv links the same source files into every stack, but Python would compile them again in each, which takes longer than
the whole build. Python checks a compiled file against its source, so a wrong link costs nothing but that compilation.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

_DONORS = 8


def share_bytecode(stack: Path) -> None:
    others = [folder for folder in stack.parent.iterdir() if folder.is_dir() and folder != stack]
    with contextlib.suppress(OSError):  # another process may be removing a stack
        donors = sorted(others, key=lambda folder: folder.stat().st_mtime, reverse=True)[:_DONORS]
        for marker in stack.glob("lib/*/site-packages/*/__init__.py"):
            for donor in donors:
                twin = donor / marker.relative_to(stack)
                if twin.exists() and twin.samefile(marker):
                    _link_compiled(twin.parent, marker.parent)


def _link_compiled(source: Path, target: Path) -> None:
    """Link the compiled files of one tree into another.

    Python compiles a package before anything within it, so the walk ends where nothing was imported.
    """
    compiled = source / "__pycache__"
    if not compiled.is_dir() or not target.is_dir():
        return
    (target / "__pycache__").mkdir(exist_ok=True)
    for file in compiled.iterdir():
        with contextlib.suppress(FileExistsError):
            os.link(file, target / "__pycache__" / file.name)
    for entry in os.scandir(source):
        if entry.is_dir():
            _link_compiled(Path(entry.path), target / entry.name)
