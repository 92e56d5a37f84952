"""Turning an exception into a finding.

torch, CUDA and gloo raise plain RuntimeErrors, so only their words tell one kind from another. A rank's failure is
read here and in `misplacement`, and the controller goes by the finding's check and the event's cause.
"""

from __future__ import annotations

import dataclasses
import re
import runpy
import subprocess
import sys
import sysconfig
import traceback
from collections.abc import Callable
from types import FrameType

import samestep
from samestep import virtual
from samestep.credentials import hide
from samestep.records.events import Cause
from samestep.records.finding import Finding
from samestep.records.source import location, source_line
from samestep.virtual.core import misplacement, sites, violations
from samestep.virtual.stand_ins.libraries import explain
from samestep.worker.refusals import CannotShrink

_CAUSES: dict[Cause, str] = {
    "peer": r"Connection (closed|reset) by peer|Broken pipe|remote process exited|Connection was likely",
    "port": r"(?i)EADDRINUSE|address already in use",
    "machine": r"No space left on device|Disk quota exceeded|Read-only file system|File too large"
    r"|Too many open files|Cannot allocate memory"
    r"|CUDA-capable device\(s\) is/are busy|no kernel image is available"
    r"|NVIDIA driver on your system is too old|CUDA driver version is insufficient|Found no NVIDIA driver"
    # Triton and DeepSpeed compile code as they first use a GPU.
    r"|Failed to find C compiler|CUDA_HOME (does not exist|environment variable is not set)"
    r"|Ninja is required to load|Installed CUDA version \S+ does not match|Error building extension",
}
#: How Python, torch, SQLite and Rust's libraries word a write that a sandbox has refused.
_DENIED = (
    r"Permission denied|Operation not permitted|Value too large for defined data type|Invalid cross-device link"
    r"|File \S.* cannot be opened|readonly database"
)
#: The file in which Triton calls the C compiler, which fails without Python's headers, for one.
_TRITON_BUILD = "/triton/runtime/build.py"
_MESSAGE_LENGTH = 300
_STANDARD_LIBRARY = f"{sysconfig.get_path('stdlib')}/"
#: A line that calls a function with arguments which it was itself given.
_PASSES_ON = re.compile(r"\*\*\w+|\(\*\w+|original\(|getattr\(|next\(|len\(")
_SAVING = re.compile(r"_?save(_(model|pretrained|checkpoint|state|file|16bit_model))?")

#: Each may add what it knows to a finding, given the frames that the exception has passed.
annotators: list[Callable[[Finding, list[FrameType]], Finding]] = []


class MachineFault(RuntimeError):
    """This machine lacks something that the job needs, which is no finding about the libraries."""


class OwnFault(RuntimeError):
    """samestep's own code failed, which is no finding either."""


def as_own_fault(error: BaseException, *, innermost_only: bool = False) -> OwnFault | None:
    """Return an `OwnFault` for a programming error in which no library and no code of the user took part.

    A command's own code is always on the stack, so there only the innermost frame counts. That frame may be a hook
    which passes the script's arguments on to C, where a wrong one is a TypeError or an IndexError.
    """
    stack = sites.stack_of(error)[-1 if innermost_only else 0 :]
    is_ours = all(code.co_filename.startswith((*samestep.__path__, "<", runpy.__file__)) for code, _ in stack)
    if innermost_only and stack:
        is_ours = "/samestep/worker/" in stack[0][0].co_filename and not _PASSES_ON.search(
            sites.site_source(stack[0]) or ""
        )
    if not stack or not is_ours or not isinstance(error, TypeError | AttributeError | LookupError | NameError):
        return None
    if sites.is_virtual(stack[-1]) or misplacement.is_misplacement(error):
        return None
    where = sites.site_location(stack[-1])
    return OwnFault(f"samestep itself failed at {where} with {type(error).__name__}: {error}")


def cause_of(error: BaseException) -> Cause:
    is_from_tritons_compiler = any(code.co_filename.endswith(_TRITON_BUILD) for code, _ in sites.stack_of(error))
    if isinstance(error, MachineFault) or is_from_tritons_compiler:
        return "machine"
    if isinstance(error, CannotShrink | OwnFault) or explain(error):
        return "refusal"
    if cause := next((cause for cause, words in _CAUSES.items() if re.search(words, str(error))), None):
        return cause
    chain = violations.chain(error)
    if any(re.search(_DENIED, str(link)) for link in chain):
        return "denied"
    return "outside" if any(isinstance(link, OSError | subprocess.SubprocessError) for link in chain) else "program"


def describe_failure(error: BaseException, *, is_about_the_stack: bool = False) -> Finding:
    """Return the finding of an exception. A command may be there to test an import, unlike one `about_the_stack`."""
    finding = virtual.finding_for(error) or _from_cudas_error(error) or _from_message(error)
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if is_about_the_stack and finding.check == "crash" and any(map(_loads_a_library, frames)):
        finding = dataclasses.replace(finding, is_import_error=True)
    for add_context in annotators:
        finding = add_context(finding, frames)
    return finding


def was_saving(error: BaseException) -> bool:
    return any(_SAVING.fullmatch(frame.f_code.co_name) for frame, _ in traceback.walk_tb(error.__traceback__))


def _from_cudas_error(error: BaseException) -> Finding | None:
    """The finding of a broken device rule on a real GPU, with the line and the kind that it has on a virtual one."""
    for link in reversed(violations.chain(error)) if "torch" in sys.modules else ():
        if (stack := sites.stack_of(link)) and (operation := misplacement.operation_of(link, stack)):
            site = stack[sites.blamed_position(stack)]
            where, source = sites.site_location(site), sites.site_source(site)
            return dataclasses.replace(_from_message(link), kind=operation, location=where, source=source)
    return None


def _from_message(error: BaseException) -> Finding:
    text = hide(" ".join(str(error).split()))  # a URL that was cut could no longer be recognised
    shortened = text if len(text) <= _MESSAGE_LENGTH else text[:_MESSAGE_LENGTH] + "..."
    lines = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    place = next((line for line in reversed(lines) if not _is_plumbing(line[0])), lines[-1] if lines else None)
    name = type(error).__name__
    return Finding(
        check="placement" if misplacement.is_misplacement(error) else "crash",
        message=f"{name}: {shortened}" if text else name,
        location=location(*place) if place else None,
        source=source_line(*place) if place else None,
        # The opening words tell errors of one type apart. Numbers and paths change from run to run.
        kind=" ".join([name, *[word for word in text.split() if not re.search(r"[\d/]", word)][:5]]),
        is_import_error=_is_import_error(error),
        error_type=name,
    )


def _is_import_error(error: BaseException) -> bool:
    # transformers and TRL wrap the errors of their lazy imports.
    wrapped = traceback.walk_tb(error.__cause__.__traceback__) if error.__cause__ else ()
    return isinstance(error, ImportError | SyntaxError) or any(f.f_code.co_name == "import_module" for f, _ in wrapped)


def _loads_a_library(frame: FrameType) -> bool:
    is_imported = frame.f_code.co_name == "<module>" and not frame.f_globals.get("__name__", "").endswith("main__")
    return is_imported and "-packages/" in frame.f_code.co_filename


def _is_plumbing(filename: str) -> bool:
    is_standard = filename.startswith(_STANDARD_LIBRARY) and "-packages/" not in filename
    return is_standard or filename.startswith((*samestep.__path__, "<")) or location(filename, 0).startswith("torch/")
