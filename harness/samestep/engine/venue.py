"""Choosing the stack and the devices of a case."""

from __future__ import annotations

import dataclasses

from samestep.engine.jobs import job_for, optional_libraries, required_libraries
from samestep.engine.results import CaseResult
from samestep.errors import CannotRun
from samestep.launch.gpus import driver_fault, real_gpus
from samestep.records.job import Job
from samestep.scenario.settings import Settings
from samestep.stacks.provider import StackChoice, StackProvider
from samestep.stacks.stack import Stack


@dataclasses.dataclass(frozen=True)
class Venue:
    """Where a case runs."""

    stack: Stack
    devices: str
    notes: list[str]
    shares_gpu: bool = False

    def job(self, settings: Settings) -> Job:
        return job_for(settings, self.devices, shares_gpu=self.shares_gpu)

    def described_in(self, result: CaseResult) -> CaseResult:
        return dataclasses.replace(
            result, devices=self.devices, versions=self.stack.versions, packages=self.stack.packages, notes=self.notes
        )


def why_not_on_real_gpus(settings: Settings, available: int) -> str | None:
    needed = _gpus_needed(settings)
    can_share = available > 0 and settings.mode.distributed and not settings.first_gpu
    if available >= needed or can_share:
        return None
    return f"the case needs {needed} {'distinct ' * bool(available)}GPU(s), and this machine offers {available}"


def choose_venue(settings: Settings, choice: StackChoice, stacks: StackProvider, devices: str, launcher: str) -> Venue:
    """`devices` is `auto`, `virtual` or `cuda`."""
    available = 0 if devices == "virtual" else len(real_gpus())
    obstacle = why_not_on_real_gpus(settings, available)
    if obstacle and devices == "cuda":
        raise CannotRun("; ".join(filter(None, [f"real GPUs were asked for: {obstacle}", driver_fault()])))
    stack, note = stacks.for_trainer(
        settings.trainer,
        choice.over(settings.stack.packages, settings.stack.as_of),
        optional_libraries(settings, launcher),
        cuda=available > 0,  # also for its virtual cases, so that a machine with GPUs needs one stack and not two
    )
    if missing := [name for name in required_libraries(settings, launcher) if name not in stack.packages]:
        raise CannotRun(f"{stack.description} lacks {', '.join(missing)}")
    if not obstacle and not stack.has_cuda_torch:
        obstacle = f"the torch of {stack.description} was built without CUDA"
        if devices == "cuda":
            raise CannotRun(f"real GPUs were asked for: {obstacle}")
    shares_gpu = not obstacle and available < _gpus_needed(settings)
    notes = [note] if note else []
    notes += [f"ran on virtual devices: {obstacle}"] if obstacle and available else []
    notes += ["the ranks shared one GPU, which cannot show a tensor on another rank's"] if shares_gpu else []
    notes += [f"{settings.nodes} nodes ran as torchrun agents on this machine"] if settings.nodes > 1 else []
    return Venue(stack, "virtual" if obstacle else "cuda", notes, shares_gpu)


def _gpus_needed(settings: Settings) -> int:
    return settings.nodes * (settings.first_gpu + settings.gpus)
