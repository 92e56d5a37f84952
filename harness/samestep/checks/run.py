"""What checks look at."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import safetensors
import safetensors.numpy
from pydantic import BeforeValidator

from samestep.checks.basis import Basis
from samestep.checks.compare.tensors import Tensors, total_norm
from samestep.checks.timeline import Timeline
from samestep.progress import Notify, Progress, ignore
from samestep.records import codec
from samestep.records.events import Outcome
from samestep.records.finding import Finding
from samestep.records.fit import Fit
from samestep.records.intent import Intent
from samestep.records.job import Job, RunFolder
from samestep.records.recording import Recording, TensorKind, tensor_key
from samestep.scenario.settings import Settings

#: JSON has null for a number that is not finite.
Number = Annotated[float, BeforeValidator(lambda value: math.nan if value is None else value)]


@dataclass(frozen=True)
class Curves:
    """A run's numbers, one per step."""

    loss: list[Number] = field(default_factory=list)
    gradient_norm: list[Number] = field(default_factory=list)


@dataclass(frozen=True)
class FinishedRun:
    """All that one job left behind."""

    job: Job
    folder: RunFolder
    #: By rank. They are complete only if the run is.
    recordings: list[Recording]
    stored_tensors: list[Tensors]
    outcome: Outcome = field(default_factory=Outcome)
    #: The run was made by an earlier session.
    cached: bool = False
    timeline: Timeline = field(default_factory=lambda: Timeline([]))

    @classmethod
    def read(cls, job: Job, folder: RunFolder, outcome: Outcome, cached: bool = False) -> FinishedRun:
        """Raises OSError if a file that a completed run must have is missing or damaged."""
        ranks = [rank for rank in range(job.layout.world_size) if folder.recording_of(rank).exists()]
        recordings = [codec.read(Recording, folder.recording_of(rank)) for rank in ranks]
        is_whole = outcome.completed or outcome.has_compared_steps
        try:
            tensors = [
                safetensors.numpy.load_file(folder.tensors(each.rank)) if each.steps else {}
                for each in (recordings if is_whole else ())
            ]
        except safetensors.SafetensorError as error:
            raise OSError(f"{folder.path} holds a damaged tensor file: {error}") from None
        return cls(job, folder, recordings, tensors, outcome, cached, Timeline.read(folder.recording))

    @property
    def failure(self) -> Finding | None:
        """What ended the run early."""
        return self.outcome.failure

    @property
    def log(self) -> Path:
        """The output of a whole command, or else of the first rank."""
        return self.folder.log(0) if self.folder.log(0).exists() else self.folder.launcher_log

    @property
    def recording(self) -> Recording:
        """The first rank's recording."""
        return self.recordings[0]

    @property
    def intent(self) -> Intent:
        return self.recording.intent

    @property
    def curves(self) -> Curves:
        """For the steps that every rank took. A loss that was not seen is NaN, and a norm is that before clipping."""
        steps = list(zip(*(recording.steps for recording in self.recordings), strict=False))
        seen = [[step.loss for step in ranks if step.loss is not None] for ranks in steps]
        return Curves(
            loss=[sum(losses) / len(losses) if losses else math.nan for losses in seen],
            gradient_norm=[self._gradient_norm(number) for number in range(1, len(steps) + 1)],
        )

    def _gradient_norm(self, step: int) -> float:
        kinds: tuple[TensorKind, ...] = "applied_gradient", "unclipped_gradient"
        every = (self.tensors(kind, step, rank) for kind in kinds for rank in range(len(self.stored_tensors)))
        return total_norm({key: part for parts in every for key, part in parts.items()})

    def tensors(self, kind: TensorKind, step: int, rank: int = 0) -> Tensors:
        """Return a rank's tensors by their keys, each of which `shown_name` turns into a parameter's name."""
        prefix = tensor_key(kind, step)
        stored = self.stored_tensors[rank]
        return {key.removeprefix(prefix): stored[key].astype(float) for key in sorted(stored) if key.startswith(prefix)}


class NotApplicable(Exception):
    """A check has nothing to say about this case. The result notes why."""


class NothingToCompare(NotApplicable):
    """The check applies to such a case, but this run offers nothing to compare. The case is not skipped for it."""


class NoSubject(NothingToCompare):
    """The check is about something that most workloads never do. It is listed only if it was asked for."""


@dataclass
class Evidence:
    """What a check is given: the run under test, and a way to make further runs."""

    run: FinishedRun
    #: Gives the run of another job on the same stack.
    execute: Callable[[Job], FinishedRun]
    #: The case's settings, also those that no rank reads.
    settings: Settings = field(default_factory=Settings)
    notify: Notify = ignore
    #: The checks leave here what a reader might act on, what only explains a verdict, and what their runs altered.
    notes: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    #: By check, the references that it has used.
    bases: dict[str, list[Basis]] = field(default_factory=dict)
    #: The two runs whose numbers were compared. The first is the run under test, or a plainer pass of it.
    compared: tuple[FinishedRun, FinishedRun] | None = None
    #: The one replay whose gradient the run has been found to equal.
    equal: FinishedRun | None = None
    #: A replay in one process.
    alone: FinishedRun | None = None
    #: The run has been started again from a checkpoint, and has trained on.
    has_resumed: bool = False
    #: The memory that the job needs at full size.
    fit: Fit | None = None
    #: What the checks before this one have found.
    findings: list[Finding] = field(default_factory=list)

    def run_of(self, job: Job) -> FinishedRun:
        """The run of another job. A job that this stack cannot run makes the check not apply."""
        run = self.run if job == self.run.job else self.execute(job)
        if run.outcome.unsupported:
            raise NotApplicable(run.outcome.unsupported)
        return run

    def tell(self, activity: str) -> None:
        """Announce a further run, unless it will take a mere moment."""
        if not self.run.job.rehearsal.is_short:
            self.notify(Progress("running", activity))

    def held_to(self, check: str, *bases: Basis) -> None:
        self.bases[check] = list(dict.fromkeys([*self.bases.get(check, ()), *bases]))

    def lacking(self, reason: str) -> NotApplicable:
        """Return what a check raises if the run never did what it looks at. That is news only if it was asked for."""
        return NotApplicable(reason) if self.settings.names_its_checks else NothingToCompare(reason)
