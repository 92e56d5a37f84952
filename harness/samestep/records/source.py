"""Source files: their lines as findings name them, and their state."""

from __future__ import annotations

import linecache
import os
import re
from pathlib import Path

from samestep.credentials import hide

_INSTALL_FOLDER = re.compile(r".*/(?:site|dist)-packages/")
#: Without namespaces, a checked command works in copies of its folders, which lie below this one.
_COPIES = re.compile(r".*/runs/[0-9a-f]{12}/scratch/files(?=/)")


def location(filename: str, line: int) -> str:
    """Return `file:line`. An installed file is named from its package down, which reads the same in every stack."""
    return f"{_INSTALL_FOLDER.sub('', outside_copies(filename))}:{line}"


def outside_copies(path: str) -> str:
    return _COPIES.sub("", path)


def module_path(filename: str) -> str:
    """Name a file from its package down, so that a checkout reads like another checkout, and like its releases."""
    if _INSTALL_FOLDER.match(filename):
        return _INSTALL_FOLDER.sub("", filename)
    packages = [folder for folder in Path(filename).parents if (folder / "__init__.py").exists()]
    return str(Path(filename).relative_to(packages[-1].parent)) if packages else Path(filename).name


def source_line(filename: str, line: int) -> str | None:
    return hide(linecache.getline(filename, line).strip()) or None


def file_state(path: str) -> str:
    """Return a text that changes when a file is edited or replaced, as by a renamed folder or a new link."""
    try:
        status = os.stat(path)  # noqa: PTH116 - called for thousands of files
    except (OSError, ValueError):
        return "absent"
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"
