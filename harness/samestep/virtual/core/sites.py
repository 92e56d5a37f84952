"""The line of user or library code on whose behalf torch is working."""

from __future__ import annotations

import functools
import inspect
import sys
import sysconfig
import threading
from collections.abc import Sequence
from pathlib import Path
from types import CodeType, FrameType

from samestep.records.source import location, source_line

#: A place in a program: a code object and an instruction offset. Its line number is worked out only on demand.
Site = tuple[CodeType, int]

_VIRTUAL = f"{Path(__file__).parents[1]}/"
SAMESTEP = f"{Path(__file__).parents[2]}/"
_STANDARD_LIBRARY = f"{sysconfig.get_path('stdlib')}/"


class _Plumbing(dict[str, bool]):
    """A cache that tells whether a file belongs to torch, samestep or Python itself."""

    def __missing__(self, filename: str) -> bool:
        torch_folder = f"{sys.modules['torch'].__path__[0]}/"
        standard = filename.startswith(_STANDARD_LIBRARY) and "-packages/" not in filename
        standard = standard or filename.endswith("/typing_extensions.py")  # torch's deprecated functions go through it
        # Triton only passes a launch on.
        standard = standard or any(f"/triton/{part}/" in filename for part in ("runtime", "backends", "compiler"))
        self[filename] = standard or filename.startswith((torch_folder, SAMESTEP, "<frozen "))
        return self[filename]


_plumbing = _Plumbing()
is_plumbing = _plumbing.__getitem__


def caller(start: FrameType | None = None) -> Site:
    """Return the innermost site in user or library code or, if there is none, in samestep's worker."""
    frame: FrameType | None = start or sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if not _plumbing[code.co_filename]:
            return code, frame.f_lasti
        frame = frame.f_back
    frame = innermost = start or sys._getframe(1)
    while frame is not None:
        filename = frame.f_code.co_filename
        if filename.startswith(SAMESTEP) and not filename.startswith(_VIRTUAL):
            return frame.f_code, frame.f_lasti
        if innermost.f_code.co_filename.startswith(_VIRTUAL):
            innermost = frame
        frame = frame.f_back
    return innermost.f_code, innermost.f_lasti


def current_stack() -> list[Site]:
    """Return the sites of this thread, the outermost first."""
    stack: list[Site] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        stack.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return stack[::-1]


def stack_of(error: BaseException) -> list[Site]:
    """Return the sites that an exception has passed, the outermost first."""
    stack, entry = [], error.__traceback__
    while entry is not None:
        stack.append((entry.tb_frame.f_code, entry.tb_lasti))
        entry = entry.tb_next
    return stack


def blamed_position(stack: Sequence[Site]) -> int:
    """Return the position in `stack` of the site that `caller` would choose."""
    ranking = [
        (not _plumbing[site[0].co_filename], site[0].co_filename.startswith(SAMESTEP), position)
        for position, site in enumerate(stack)
        if not is_virtual(site)
    ]
    return max(ranking)[-1] if ranking else 0


def is_virtual(site: Site) -> bool:
    return site[0].co_filename.startswith(_VIRTUAL)


def call_chain(length: int = 8) -> list[Site]:
    """Return the innermost site in each library on the stack, and every site in the user's own files."""
    innermost: FrameType = sys._getframe(1)
    if caller(innermost)[0].co_filename.startswith(_VIRTUAL):
        # On real GPUs, backward runs in threads of C++'s own, on behalf of the main thread.
        innermost = sys._current_frames().get(threading.main_thread().ident or 0, innermost)
    chain: dict[object, Site] = {}
    frame: FrameType | None = innermost
    while frame is not None and len(chain) < length:
        filename = frame.f_code.co_filename
        if not _plumbing[filename]:
            chain.setdefault(_library(filename) or frame.f_code, (frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return list(chain.values()) or [caller(innermost)]


@functools.cache
def _library(filename: str) -> str:
    """Return the package that a file belongs to. The user's own files have none."""
    return location(filename, 0).partition("/")[0]


def called_by_autograd() -> bool:
    """Whether the current operation comes from the autograd engine itself, and not from a hook or a Python formula."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_VIRTUAL):
        frame = frame.f_back
    return frame is not None and "run_backward" in frame.f_code.co_names


def arguments_from_autograd() -> list[object]:
    """Return the arguments of the function that the autograd engine has called, and then those of its callees."""
    arguments: list[object] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and "run_backward" not in frame.f_code.co_names:
        names, starred, _, values = inspect.getargvalues(frame)
        arguments[:0] = [values.get(name) for name in (*names, starred or "")]
        frame = frame.f_back
    return arguments


@functools.lru_cache(1 << 14)  # equal code objects have the same lines, whichever files they are from
def line_of(site: Site) -> int:
    code, offset = site
    lines = (line for start, end, line in code.co_lines() if start <= offset < end and line is not None)
    return next(lines, code.co_firstlineno)


def site_location(site: Site) -> str:
    return location(site[0].co_filename, line_of(site))


def site_source(site: Site) -> str | None:
    return source_line(site[0].co_filename, line_of(site))
