"""What checks look at."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from samestep.checks.commands.timeline import Timeline
from samestep.progress import Notify, ignore
from samestep.records import codec
from samestep.records.events import Outcome
from samestep.records.finding import Finding
from samestep.records.job import Command, Job, RunFolder
from samestep.records.trace import Reference, TensorKind, Trace, tensor_key
from samestep.scenario.settings import Settings

Tensors = dict[str, NDArray[numpy.floating]]


@dataclass(frozen=True)
class Curves:
    """A run's numbers, one per step."""

    loss: list[float]
    gradient_norm: list[float]


@dataclass(frozen=True)
class FinishedRun:
    """All that one job left behind."""

    job: Job
    folder: RunFolder
    #: By rank. They are complete only if the run is.
    traces: list[Trace]
    stored_tensors: list[Tensors]
    outcome: Outcome = field(default_factory=Outcome)
    #: The run was made by an earlier session.
    cached: bool = False
    timeline: Timeline = field(default_factory=lambda: Timeline([]))

    @classmethod
    def read(cls, job: Job, folder: RunFolder, outcome: Outcome, cached: bool = False) -> FinishedRun:
        """Raises OSError if a file that a completed run must have is missing or damaged."""
        ranks = [rank for rank in range(job.layout.world_size) if folder.trace(rank).exists()]
        if outcome.completed and not isinstance(job.workload, Command):  # a command decides how many ranks it has
            ranks = list(range(job.layout.world_size))
        traces = [codec.read(Trace, folder.trace(rank)) for rank in ranks]
        is_whole = outcome.completed or outcome.has_compared_steps
        try:
            tensors = [safetensors.numpy.load_file(folder.tensors(rank)) for rank in ranks if is_whole]
        except safetensors.SafetensorError as error:
            raise OSError(f"{folder.path} holds a damaged tensor file: {error}") from None
        return cls(job, folder, traces, tensors, outcome, cached, Timeline.read(folder.recording))

    @property
    def failure(self) -> Finding | None:
        """What ended the run early."""
        return self.outcome.failure

    @property
    def curves(self) -> Curves:
        """For the steps that every rank took. A loss that was not reported is NaN."""
        steps = list(zip(*(trace.steps for trace in self.traces), strict=False))
        return Curves(
            loss=[sum(math.nan if s.loss is None else s.loss for s in ranks) / len(ranks) for ranks in steps],
            gradient_norm=[self._gradient_norm(number) for number in range(1, len(steps) + 1)],
        )

    def _gradient_norm(self, step: int) -> float:
        if not isinstance(self.job.workload, Command):
            return self.applied_norm(step) if self.sets_clipping else self.unclipped_norm(step)
        ranks = range(len(self.stored_tensors))
        parts = {key: part for rank in ranks for key, part in self.tensors("applied_gradient", step, rank).items()}
        return math.sqrt(sum(float(part @ part) for part in parts.values()))

    @property
    def sets_clipping(self) -> bool:
        """Whether the case chose a threshold. Its "gradient norm" is then the clipped one, and otherwise the logged."""
        return "max_grad_norm" in self.job.trainer_args

    def applied_norm(self, step: int) -> float:
        """The norm of the gradient that a trainer's optimizer was given."""
        return math.sqrt(sum(trace.steps[step - 1].gradient_squares for trace in self.traces))

    def unclipped_norm(self, step: int) -> float:
        measured = self.traces[0].steps[step - 1].unclipped_norm
        return self.applied_norm(step) if measured is None else measured

    def router_loss(self, step: int) -> float:
        return sum(trace.steps[step - 1].router_loss for trace in self.traces) / len(self.traces)

    def rows(self, step: int) -> list[str]:
        """The step's rows over all ranks, sorted. Neighbours along the tensor axis share theirs."""
        readers = self.traces[:: self.job.layout.mesh.tensor]
        return sorted(row for trace in readers for row in trace.steps[step - 1].rows)

    def after(self, step: int) -> FinishedRun:
        """The rest of the run, as if it had begun with the weights of that step."""
        traces = [replace(trace, steps=trace.steps[step:]) for trace in self.traces]
        stored = [
            {
                tensor_key("weights", later - step, name): tensor
                for later in range(step, self.job.steps + 1)
                for name, tensor in self.tensors("weights", later, trace.rank).items()
            }
            for trace in traces
        ]
        return replace(
            self, job=self.job.with_settings(steps=self.job.steps - step), traces=traces, stored_tensors=stored
        )

    def tensors(self, kind: TensorKind, step: int, rank: int = 0) -> Tensors:
        """By parameter name."""
        prefix = tensor_key(kind, step)
        stored = self.stored_tensors[rank]
        return {key.removeprefix(prefix): stored[key].astype(float) for key in sorted(stored) if key.startswith(prefix)}


class NotApplicable(Exception):
    """A check has nothing to say about this case. The result notes why."""


class NothingToCompare(NotApplicable):
    """The check applies to such a case, but this run offers nothing to compare. The case is not skipped for it."""


@dataclass
class Evidence:
    """What a check is given: the run under test, and a way to make further runs."""

    run: FinishedRun
    #: Gives the run of another job on the same stack.
    execute: Callable[[Job], FinishedRun]
    #: The case's settings, also those that no rank reads.
    settings: Settings = field(default_factory=Settings)
    notify: Notify = ignore
    #: The checks leave here what a reader should know, and what their further runs altered.
    notes: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    #: The two runs whose numbers were compared. The first is the run under test, or a plainer pass of a command.
    compared: tuple[FinishedRun, FinishedRun] | None = None
    #: A command's run in one process.
    alone: FinishedRun | None = None
    #: A command has been started again from a checkpoint, and has trained on.
    has_resumed: bool = False
    #: What the checks before this one have found.
    findings: list[Finding] = field(default_factory=list)

    def run_of(self, job: Job) -> FinishedRun:
        """The run of another job. A job that this stack cannot run makes the check not apply."""
        run = self.run if job == self.run.job else self.execute(job)
        if run.outcome.unsupported:
            raise NotApplicable(run.outcome.unsupported)
        return run

    @functools.cached_property
    def reference(self) -> FinishedRun:
        """The simplest run that should equal the one under test, which may be that run itself."""
        return self.run_of(self.run.job.reference(self.reference_kind))

    @property
    def reference_kind(self) -> Reference:
        """What the trainer declared. A router is balanced over each micro-batch, so no full batch equals it."""
        declared = self.run.traces[0].reference
        return "micro_batches" if declared == "full_batch" and self._has_router_loss else declared

    @property
    def why_no_reference(self) -> str | None:
        """Why no other run is mathematically equal to the one under test, or None if one is."""
        job = self.run.job
        if job.trainer_args.get("neftune_noise_alpha"):
            return "NEFTune draws noise for each micro-batch"
        if job.layout.mesh.context > 1 and self._has_router_loss:
            return "a router is balanced over each rank's pieces of the rows"
        is_scattered = job.layout.mode.wrapper == "data_parallel" and self.reference_kind == "micro_batches"
        if is_scattered and (job.padded_rows or 0) % (job.micro_batch_size * job.layout.data_parallel_size):
            return "the loss is a mean over each GPU's rows, and nn.DataParallel deals a short batch out evenly"
        return None

    @property
    def _has_router_loss(self) -> bool:
        return any(step.router_loss for step in self.run.traces[0].steps)
