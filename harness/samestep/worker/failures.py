"""Turning the exception that ended a rank into a finding."""

from __future__ import annotations

import dataclasses
import re
import time
import traceback
from collections.abc import Mapping
from types import FrameType
from typing import Any

import samestep
from samestep import virtual
from samestep.records.finding import Finding
from samestep.records.source import location, source_line
from samestep.records.trace import Failure, Trace

#: How real CUDA, NCCL and the libraries' own guards word a misplaced tensor.
_MISPLACED = re.compile(
    r"on the same device|must be on the original device|must be CUDA and dense|same type of devices"
    r"|No backend type associated with device type|expected device \S+ but got|can't convert cuda"
    r"|invalid device ordinal|device type for generator",
    re.IGNORECASE,
)
_LOST_PEER = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited|Connection was likely")
_MESSAGE_LENGTH = 300


def describe_failure(error: BaseException, trace: Trace, models: Mapping[str, Any]) -> Failure:
    when = time.time()
    frames = list(traceback.walk_tb(error.__traceback__))
    finding = virtual.finding_for(error) or _from_message(error, frames)
    role = _running_model(frames, models) if finding.check == "placement" else None
    finding = dataclasses.replace(
        finding,
        message=f"{finding.message}, in the {role} model" if role else finding.message,
        rank=trace.rank,
        step=len(trace.steps) + 1 if trace.started else None,
    )
    left_quietly = isinstance(error, SystemExit) and not error.code
    return Failure(finding, when, bool(_LOST_PEER.search(str(error))), left_quietly)


def _from_message(error: BaseException, frames: list[tuple[FrameType, int]]) -> Finding:
    text = " ".join(str(error).split())
    shortened = text if len(text) <= _MESSAGE_LENGTH else text[:_MESSAGE_LENGTH] + "..."
    lines = [(frame.f_code.co_filename, line) for frame, line in frames]
    place = next((line for line in reversed(lines) if not _is_plumbing(line[0])), lines[-1])
    name = type(error).__name__
    return Finding(
        check="placement" if _MISPLACED.search(text) else "crash",
        message=f"{name}: {shortened}" if text else name,
        location=location(*place),
        source=source_line(*place),
        # The opening words tell errors of one type apart. Numbers and paths change from run to run.
        kind=" ".join([name, *[word for word in text.split() if not re.search(r"[\d/]", word)][:5]]),
    )


def _is_plumbing(filename: str) -> bool:
    return filename.startswith((*samestep.__path__, "<")) or location(filename, 0).startswith("torch/")


def _running_model(frames: list[tuple[FrameType, int]], models: Mapping[str, Any]) -> str | None:
    """The role of the model whose code was innermost."""
    roles = {id(layer): role for role, model in models.items() for layer in model.modules()}
    return next(filter(None, (roles.get(id(frame.f_locals.get("self"))) for frame, _ in reversed(frames))), None)
