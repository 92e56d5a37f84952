"""What checks look at."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from samestep.engine.results import Curves
from samestep.records import codec
from samestep.records.finding import Finding
from samestep.records.job import Job, RunFolder
from samestep.records.trace import TensorKind, Trace, tensor_key
from samestep.scenario.vocabulary import Mode

Tensors = dict[str, NDArray[numpy.floating]]


@dataclass(frozen=True)
class FinishedRun:
    job: Job
    folder: RunFolder
    #: By rank. Complete only if the run is.
    traces: list[Trace]
    stored_tensors: list[Tensors]
    #: What ended the run early.
    ending: Finding | None = None
    #: It was made by an earlier session.
    cached: bool = False

    @classmethod
    def read(cls, job: Job, folder: RunFolder, ending: Finding | None, cached: bool = False) -> FinishedRun:
        ranks = range(job.ranks)
        traces = [codec.read(Trace, folder.trace(rank)) for rank in ranks if folder.trace(rank).exists()]
        has_tensors = ending is None and all(trace.finished for trace in traces)
        try:
            tensors = [safetensors.numpy.load_file(folder.tensors(rank)) for rank in ranks if has_tensors]
        except safetensors.SafetensorError as error:
            raise OSError(f"{folder.path} holds a damaged tensor file: {error}") from None
        return cls(job, folder, traces, tensors, ending, cached)

    @property
    def completed(self) -> bool:
        return self.ending is None and len(self.traces) == self.job.ranks and all(t.finished for t in self.traces)

    @property
    def unsupported(self) -> str | None:
        return next((trace.unsupported for trace in self.traces if trace.unsupported and not self.ending), None)

    @property
    def misconfigured(self) -> str | None:
        return next((trace.misconfigured for trace in self.traces if trace.misconfigured and not self.ending), None)

    @property
    def curves(self) -> Curves:
        """For the steps that every rank took. A loss that was not reported is NaN."""
        steps = list(zip(*(trace.steps for trace in self.traces), strict=False))
        return Curves(
            loss=[sum(math.nan if s.loss is None else s.loss for s in ranks) / len(ranks) for ranks in steps],
            gradient_norm=[math.sqrt(sum(s.gradient_squares for s in ranks)) for ranks in steps],
        )

    def rows(self, step: int) -> list[str]:
        """The step's row fingerprints over all ranks, sorted."""
        return sorted(row for trace in self.traces for row in trace.steps[step - 1].rows)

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
        return replace(self, job=replace(self.job, steps=self.job.steps - step), traces=traces, stored_tensors=stored)

    def tensors(self, kind: TensorKind, step: int, rank: int = 0) -> Tensors:
        """By parameter name."""
        prefix = tensor_key(kind, step)
        stored = self.stored_tensors[rank]
        return {key.removeprefix(prefix): stored[key].astype(float) for key in sorted(stored) if key.startswith(prefix)}


class NotApplicable(Exception):
    """A check has nothing to say about this case. The result notes why."""


@dataclass(frozen=True)
class Evidence:
    #: What the case asked for.
    mode: Mode
    run: FinishedRun
    #: Gives the run of another job on the same stack.
    execute: Callable[[Job], FinishedRun]
    resume_at: int = 3

    def companion(self, job: Job) -> FinishedRun:
        run = self.run if job == self.run.job else self.execute(job)
        if run.unsupported:
            raise NotApplicable(run.unsupported)
        return run

    @functools.cached_property
    def reference(self) -> FinishedRun:
        """The run itself where no simpler one equals it."""
        return self.companion(self.run.job.reference(self.run.traces[0].reference))
