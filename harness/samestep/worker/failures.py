"""Turning an exception into a finding.

torch, CUDA and gloo raise plain RuntimeErrors, so only their words tell one kind from another. A rank's failure is
read here, and the controller goes by the finding's check and the event's cause.
"""

from __future__ import annotations

import dataclasses
import re
import traceback
from collections.abc import Mapping
from types import FrameType
from typing import Any

import samestep
from samestep import virtual
from samestep.records.events import Cause
from samestep.records.finding import Finding
from samestep.records.source import location, source_line
from samestep.virtual.stand_ins.libraries import explain
from samestep.worker.refusals import CannotShrink

#: How real CUDA, NCCL and the libraries' own guards word a misplaced tensor.
_MISPLACED = re.compile(
    r"on the same device|must be on the original device|must be CUDA and dense|same type of devices"
    r"|No backend type associated with device type|expected device \S+ but got|can't convert cuda"
    r"|invalid device ordinal|device type for generator",
    re.IGNORECASE,
)
_CAUSES: dict[Cause, str] = {
    "peer": r"Connection (closed|reset) by peer|Broken pipe|remote process exited|Connection was likely",
    "port": r"(?i)EADDRINUSE|address already in use",
    "machine": r"No space left on device|Disk quota exceeded|Read-only file system"
    r"|CUDA-capable device\(s\) is/are busy",
}
_MESSAGE_LENGTH = 300


class MachineFault(RuntimeError):
    """This machine lacks something that the job needs, which is no finding about the libraries."""


def cause_of(error: BaseException) -> Cause:
    if isinstance(error, MachineFault):
        return "machine"
    if isinstance(error, CannotShrink) or explain(error):
        return "refusal"
    return next((cause for cause, words in _CAUSES.items() if re.search(words, str(error))), "program")


def describe_failure(error: BaseException, models: Mapping[str, Any] | None = None) -> Finding:
    """The finding of an exception. For a misplaced tensor, it names the one of `models` that was running."""
    frames = list(traceback.walk_tb(error.__traceback__))
    finding = virtual.finding_for(error) or _from_message(error, frames)
    role = _running_model(frames, models or {}) if finding.check == "placement" else None
    return dataclasses.replace(finding, message=f"{finding.message}, in the {role} model") if role else finding


def _from_message(error: BaseException, frames: list[tuple[FrameType, int]]) -> Finding:
    text = " ".join(str(error).split())
    shortened = text if len(text) <= _MESSAGE_LENGTH else text[:_MESSAGE_LENGTH] + "..."
    lines = [(frame.f_code.co_filename, line) for frame, line in frames]
    place = next((line for line in reversed(lines) if not _is_plumbing(line[0])), lines[-1] if lines else None)
    name = type(error).__name__
    return Finding(
        check="placement" if _MISPLACED.search(text) else "crash",
        message=f"{name}: {shortened}" if text else name,
        location=location(*place) if place else None,
        source=source_line(*place) if place else None,
        # The opening words tell errors of one type apart. Numbers and paths change from run to run.
        kind=" ".join([name, *[word for word in text.split() if not re.search(r"[\d/]", word)][:5]]),
        is_import_error=_is_import_error(error),
    )


def _is_import_error(error: BaseException) -> bool:
    # transformers and TRL wrap the errors of their lazy imports.
    wrapped = traceback.walk_tb(error.__cause__.__traceback__) if error.__cause__ else ()
    return isinstance(error, ImportError | SyntaxError) or any(f.f_code.co_name == "import_module" for f, _ in wrapped)


def _is_plumbing(filename: str) -> bool:
    return filename.startswith((*samestep.__path__, "<")) or location(filename, 0).startswith("torch/")


def _running_model(frames: list[tuple[FrameType, int]], models: Mapping[str, Any]) -> str | None:
    """The role of the model whose code was innermost."""
    roles = {id(layer): role for role, model in models.items() for layer in model.modules()}
    return next(filter(None, (roles.get(id(frame.f_locals.get("self"))) for frame, _ in reversed(frames))), None)
