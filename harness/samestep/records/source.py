"""Source files: their lines as findings name them, and their state."""

from __future__ import annotations

import linecache
import os
import re

_INSTALL_FOLDER = re.compile(r".*/(?:site|dist)-packages/")


def location(filename: str, line: int) -> str:
    """Return `file:line`. An installed file is named from its package down, which reads the same in every stack."""
    return f"{_INSTALL_FOLDER.sub('', filename)}:{line}"


def source_line(filename: str, line: int) -> str | None:
    return linecache.getline(filename, line).strip() or None


def file_state(path: str) -> str:
    """Return a text that changes when a file is edited or replaced, as by a renamed folder or a new link."""
    try:
        status = os.stat(path)  # noqa: PTH116 - called for thousands of files
    except (OSError, ValueError):
        return "absent"
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"
