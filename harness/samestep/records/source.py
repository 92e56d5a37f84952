"""Source lines, as findings name them."""

from __future__ import annotations

import linecache
import re

_INSTALL_FOLDER = re.compile(r".*/(?:site|dist)-packages/")


def location(filename: str, line: int) -> str:
    """`file:line`. An installed file is named from its package down, which reads the same in every stack."""
    return f"{_INSTALL_FOLDER.sub('', filename)}:{line}"


def source_line(filename: str, line: int) -> str | None:
    return linecache.getline(filename, line).strip() or None
