"""Which line of the user's or a library's code is behind what an inspection sees."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from samestep.records.inspection import Place
from samestep.records.source import location, source_line
from samestep.virtual.core import labels, sites

#: The files through which a call of a tensor's method or of a collective reaches the inspection.
_ON_THE_WAY = (
    sites.SAMESTEP,
    *(f"{torch.__path__[0]}/{name}" for name in ("overrides.py", "_tensor.py", "distributed/c10d_logger.py")),
)
#: Running calls, innermost first, each with the line that it had reached. No frame is kept alive by it.
Stack = dict[tuple[int, CodeType], int]


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _place(code: CodeType, line: int) -> Place:
    return Place(location(code.co_filename, line), code.co_name, source_line(code.co_filename, line))


def stack() -> Stack:
    return {(id(f), f.f_code): f.f_lineno for f in _frames() if not sites.is_plumbing(f.f_code.co_filename)}


def caller() -> Place | None:
    """The innermost line outside torch."""
    return next((_place(f.f_code, f.f_lineno) for f in _frames() if not sites.is_plumbing(f.f_code.co_filename)), None)


def direct_caller() -> Place | None:
    """The line that made the call, or None if torch made it for a purpose of its own."""
    frame = next((frame for frame in _frames() if not frame.f_code.co_filename.startswith(_ON_THE_WAY)), None)
    return None if frame is None or sites.is_plumbing(frame.f_code.co_filename) else caller()


def in_shared_call(one: Stack, other: Stack) -> Place | None:
    """The line that `one` had reached in the innermost call that `other` lies in too.

    The call that runs both the forward pass and, say, the clipping is the loop. Those inside it only pass things on.
    """
    return next((_place(call[1], line) for call, line in one.items() if call in other), None)


def origin_of(tensor: Any) -> Place | None:
    label = labels.known_label(tensor)
    if label is None or label.site is None or sites.is_plumbing(label.site[0].co_filename):
        return None
    return _place(label.site[0], sites.line_of(label.site))
