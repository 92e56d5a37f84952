"""Choosing the stack and the devices of a case."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path

from samestep.engine import projects
from samestep.engine.jobs import job_for, optional_libraries, required_libraries
from samestep.engine.results import CaseResult
from samestep.errors import CannotRun
from samestep.launch.gpus import driver_fault, real_gpus, why_unreachable
from samestep.records.finding import Finding
from samestep.records.job import Job
from samestep.scenario.case import Case
from samestep.scenario.settings import Settings
from samestep.stacks.provider import StackChoice, StackProvider
from samestep.stacks.stack import Stack


@dataclasses.dataclass(frozen=True)
class Target:
    """The stack and the kind of device that a case runs on."""

    stack: Stack
    devices: str
    notes: list[str]
    shares_gpu: bool = False

    def job(self, case: Case) -> Job:
        return job_for(case, self.devices, shares_gpu=self.shares_gpu)

    def described_in(self, result: CaseResult) -> CaseResult:
        notes = [*result.case.notes, *self.notes]
        return dataclasses.replace(
            result, devices=self.devices, versions=self.stack.versions, packages=self.stack.packages, notes=notes
        )


def why_not_on_real_gpus(case: Case, available: int) -> str | None:
    settings, needed = case.settings, _gpus_needed(case.settings)
    if settings.gpu_memory:
        return "only the memory of a virtual GPU can be chosen"
    can_share = available > 0 and settings.mode.distributed and not settings.first_gpu
    if available >= needed or can_share:
        return None
    return f"the case needs {needed} {'distinct ' if available else ''}GPU(s), and this machine offers {available}"


def choose_target(case: Case, choice: StackChoice, stacks: StackProvider, devices: str, launcher: str) -> Target:
    """Choose for any workload. `devices` is `auto`, `virtual` or `cuda`."""
    settings = case.settings
    available = 0 if devices == "virtual" else len(real_gpus())
    obstacle = why_not_on_real_gpus(case, available)
    if obstacle and devices == "cuda":
        raise CannotRun("; ".join(filter(None, [f"real GPUs were asked for: {obstacle}", driver_fault()])))
    choice = choice.over(settings.stack.packages, settings.stack.as_of)
    choice = dataclasses.replace(choice, is_for_command=bool(settings.command or case.unaltered))
    # Also for its virtual cases, so that a machine with GPUs needs one stack and not two.
    needs, cuda, note = optional_libraries(case, launcher), available > 0, None
    if settings.command and not case.unaltered:
        get = functools.partial(stacks.get, needs=needs, cuda=cuda)
        choice, stack = projects.stack_for(settings.command, case.folder.resolve(), settings.env, choice, get)
    else:
        stack, note = stacks.for_trainer(settings.trainer, choice, needs, cuda=cuda)
    if missing := [name for name in required_libraries(case, launcher) if name not in stack.packages]:
        raise CannotRun(f"{stack.description} lacks {', '.join(missing)}")
    obstacle = obstacle or why_unreachable(stack)
    if obstacle and devices == "cuda":
        raise CannotRun(f"real GPUs were asked for: {obstacle}")
    shares_gpu = not obstacle and available < _gpus_needed(settings)
    notes = [note] if note else []
    notes += stack.notes if choice.is_for_command else []
    notes += [f"the stack is that of {choice.project.file.path}"] if choice.project and choice.project.file else []
    notes += [sentence for file in choice.files for sentence in file.notes(cuda=available > 0)]
    notes += [f"ran on virtual devices: {obstacle}"] if obstacle and available else []
    notes += [f"ran on virtual devices: {fault}"] if devices == "auto" and (fault := driver_fault()) else []
    notes += ["the ranks shared one GPU, which cannot show a tensor on another rank's"] if shares_gpu else []
    notes += [f"{settings.nodes} nodes ran as torchrun agents on this machine"] if settings.nodes > 1 else []
    return Target(stack, "virtual" if obstacle else "cuda", notes, shares_gpu)


def require_usable(stack: Stack, failure: Finding | None) -> None:
    """Raise CannotRun if a library of the stack failed to load, which says nothing about how it trains."""
    # A finding names an installed file from its package down, and any other file by its whole path.
    if failure and failure.is_import_error and failure.location and not Path(failure.location).is_absolute():
        raise CannotRun(
            f"a library of {stack.description} cannot be imported: {failure.message} at {failure.location}. If it is "
            f"older than torch {stack.packages.get('torch')}, `--with torch` takes the torch of its time"
        )


def _gpus_needed(settings: Settings) -> int:
    return settings.nodes * (settings.first_gpu + settings.gpus)
