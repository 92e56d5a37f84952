"""The line of user or library code on whose behalf torch is working."""

from __future__ import annotations

import sys
import sysconfig
from pathlib import Path
from types import CodeType, FrameType

from samestep.records.source import location, source_line

#: A code object and an instruction offset. Every tensor gets one, so the line number is worked out only on demand.
Site = tuple[CodeType, int]

_VIRTUAL = f"{Path(__file__).parent}/"
_SAMESTEP = f"{Path(__file__).parent.parent}/"
_STANDARD_LIBRARY = f"{sysconfig.get_path('stdlib')}/"


class _Plumbing(dict[str, bool]):
    """Whether a file belongs to torch, samestep or Python itself."""

    def __missing__(self, filename: str) -> bool:
        torch_folder = f"{sys.modules['torch'].__path__[0]}/"
        standard = filename.startswith(_STANDARD_LIBRARY) and "-packages/" not in filename
        self[filename] = standard or filename.startswith((torch_folder, _SAMESTEP, "<frozen "))
        return self[filename]


_plumbing = _Plumbing()


def caller(start: FrameType | None = None) -> Site:
    """The innermost frame that is not plumbing; failing that, the innermost of samestep's worker."""
    frame: FrameType | None = start or sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if not _plumbing[code.co_filename]:
            return code, frame.f_lasti
        frame = frame.f_back
    frame = innermost = start or sys._getframe(1)
    while frame is not None:
        filename = frame.f_code.co_filename
        if filename.startswith(_SAMESTEP) and not filename.startswith(_VIRTUAL):
            return frame.f_code, frame.f_lasti
        if innermost.f_code.co_filename.startswith(_VIRTUAL):
            innermost = frame
        frame = frame.f_back
    return innermost.f_code, innermost.f_lasti


def called_by_autograd() -> bool:
    """Whether the current operation comes from the autograd engine itself, and not from a hook or a Python formula."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_VIRTUAL):
        frame = frame.f_back
    return frame is not None and "run_backward" in frame.f_code.co_names


def _line(site: Site) -> int:
    code, offset = site
    lines = (line for start, end, line in code.co_lines() if start <= offset < end and line is not None)
    return next(lines, code.co_firstlineno)


def site_location(site: Site) -> str:
    return location(site[0].co_filename, _line(site))


def site_source(site: Site) -> str | None:
    return source_line(site[0].co_filename, _line(site))
