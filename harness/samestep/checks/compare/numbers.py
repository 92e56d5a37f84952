"""The numbers of each step of a run, put together from the parts that its ranks recorded."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy

from samestep.checks.compare.tensors import Tensors, total_norm, weighted
from samestep.checks.run import FinishedRun
from samestep.records.recording import Step, TensorKind


@dataclass(frozen=True)
class StepNumbers:
    """One step of a run as a whole. Its tensors are sketches, by parameter name."""

    number: int
    weights: Tensors
    #: The gradient before any clipping, and the one that the optimizer was handed.
    gradient: Tensors
    applied: Tensors
    #: By rank.
    ranks: list[Step]
    #: What the optimizer added to the weights and, in one process, the gradient as the last backward pass left it.
    update: Tensors = field(default_factory=dict)
    local: Tensors = field(default_factory=dict)

    @property
    def losses(self) -> list[float]:
        """Each rank's loss. One that was not seen is NaN."""
        return [math.nan if step.loss is None else step.loss for step in self.ranks]

    @property
    def router_loss(self) -> float:
        return sum(step.router_loss for step in self.ranks) / len(self.ranks)

    @property
    def trained_weights(self) -> Tensors:
        return {name: weight for name, weight in self.weights.items() if name in self.applied}

    @property
    def loss(self) -> float:
        """The mean over the ranks that have one. Of a pipeline's stages, only the last does."""
        seen = [loss for loss in self.losses if not math.isnan(loss)]
        return sum(seen) / len(seen) if seen else math.nan

    @property
    def sketch_error(self) -> float:
        """The true norm of this step's gradient, divided by that of its sketches."""
        squares = {key: value for step in self.ranks for key, value in step.applied_squares.items()}
        return math.sqrt(sum(squares.values())) / (total_norm(self.applied) or 1.0) or 1.0

    def clipped_to(self, limit: float | None, like: StepNumbers) -> Tensors:
        """The gradient as torch would clip it. `like` is a step with the same gradient, whose true norm is known."""
        factor = 1.0 if limit is None else min(1.0, limit / (total_norm(self.gradient) * like.sketch_error + 1e-6))
        return {name: factor * gradient for name, gradient in self.gradient.items()}


def steps_taken(run: FinishedRun) -> int:
    """The number of steps that every rank took."""
    return min((len(recording.steps) for recording in run.recordings), default=0)


def steps_stored(run: FinishedRun) -> int:
    """The number of steps that replays can repeat."""
    return min((recording.stored_steps for recording in run.recordings), default=0)


def numbers_of(run: FinishedRun) -> list[StepNumbers]:
    numbers = []
    for number in range(1, steps_stored(run) + 1):
        steps = [recording.steps[number - 1] for recording in run.recordings]
        applied = whole_tensors(run, "applied_gradient", number)
        gradient = applied | whole_tensors(run, "unclipped_gradient", number)
        weights, update = whole_tensors(run, "weights", number - 1), whole_tensors(run, "update", number)
        step = StepNumbers(
            number, weights, gradient, applied, steps, update, whole_tensors(run, "local_gradient", number)
        )
        if steps[0].stated_norm and steps[0].clip_norm is None and total_norm(applied):
            factor = steps[0].stated_norm / (total_norm(applied) * step.sketch_error)
            step = replace(step, gradient=weighted([applied], [factor]))
        numbers.append(step)
    return numbers


def combination(parts: Sequence[StepNumbers], weights: Sequence[float], like: StepNumbers) -> StepNumbers:
    """What data parallelism makes of one step that each rank took alone: a weighted gradient, clipped once."""
    gradient, ranks = weighted([part.gradient for part in parts], weights), [part.ranks[0] for part in parts]
    whole = replace(parts[0], gradient=gradient, ranks=ranks)
    return replace(whole, applied=whole.clipped_to(ranks[0].clip_norm, like))


def whole_tensors(run: FinishedRun, kind: TensorKind, step: int) -> Tensors:
    """Copies of one region are averaged, and regions are added up."""
    copies: dict[str, list[Tensors]] = {}
    for rank in range(len(run.recordings)):
        own = run.tensors(kind, step, rank)
        for key in own:
            copies.setdefault(key, []).append(own)
    whole: Tensors = {}
    for key, holders in copies.items():
        name, alike = key.rpartition("@")[0], [own[key] for own in holders if own[key].shape == holders[0][key].shape]
        whole[name] = whole.get(name, 0) + numpy.mean(alike, axis=0)
    return whole
