"""The numbers of each step of a command, put together from the parts that its ranks recorded."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy

from samestep.checks.gaps import norm
from samestep.checks.run import FinishedRun, Tensors
from samestep.records.recording import Recording, StepFacts
from samestep.records.trace import TensorKind


@dataclass(frozen=True)
class StepNumbers:
    """One step of a run as a whole. Its tensors are sketches, by parameter name."""

    number: int
    #: By rank. A loss that was not seen is NaN.
    losses: list[float]
    weights: Tensors
    #: The gradient before any clipping, and the one that the optimizer was handed.
    gradient: Tensors
    applied: Tensors
    #: By rank.
    facts: list[StepFacts]
    #: What the optimizer added to the weights and, in one process, the gradient as the last backward pass left it.
    update: Tensors = field(default_factory=dict)
    local: Tensors = field(default_factory=dict)

    @property
    def loss(self) -> float:
        """The mean over the ranks that have one. Of a pipeline's stages, only the last does."""
        seen = [loss for loss in self.losses if not math.isnan(loss)]
        return sum(seen) / len(seen) if seen else math.nan

    @property
    def sketch_error(self) -> float:
        """The true norm of this step's gradient, divided by that of its sketches."""
        squares = {key: value for facts in self.facts for key, value in facts.applied_squares.items()}
        return math.sqrt(sum(squares.values())) / (total_norm(self.applied) or 1.0) or 1.0

    def clipped_to(self, limit: float | None, like: StepNumbers) -> Tensors:
        """The gradient as torch would clip it. `like` is a step with the same gradient, whose true norm is known."""
        factor = 1.0 if limit is None else min(1.0, limit / (total_norm(self.gradient) * like.sketch_error + 1e-6))
        return {name: factor * gradient for name, gradient in self.gradient.items()}


def recording_of(run: FinishedRun, rank: int = 0) -> Recording:
    recording = run.traces[rank].recording
    assert recording
    return recording


def steps_taken(run: FinishedRun) -> int:
    """The number of steps that every rank took."""
    return min((len(trace.steps) for trace in run.traces), default=0)


def steps_stored(run: FinishedRun) -> int:
    """The number of steps that replays can repeat."""
    return min((trace.recording.stored_steps for trace in run.traces if trace.recording), default=0)


def numbers_of(run: FinishedRun) -> list[StepNumbers]:
    numbers = []
    for number in range(1, steps_stored(run) + 1):
        steps = [trace.steps[number - 1] for trace in run.traces]
        applied = _whole(run, "applied_gradient", number)
        gradient = applied | _whole(run, "unclipped_gradient", number)
        losses = [math.nan if step.loss is None else step.loss for step in steps]
        facts = [step.facts for step in steps if step.facts]
        weights, update = _whole(run, "weights", number - 1), _whole(run, "update", number)
        local = _whole(run, "local_gradient", number)
        numbers.append(StepNumbers(number, losses, weights, gradient, applied, facts, update, local))
    return numbers


def combination(parts: Sequence[StepNumbers], weights: Sequence[float], like: StepNumbers) -> StepNumbers:
    """What data parallelism makes of one step that each rank took alone: a weighted gradient, clipped once."""
    gradient, facts = weighted([part.gradient for part in parts], weights), [part.facts[0] for part in parts]
    whole = replace(parts[0], losses=[part.loss for part in parts], gradient=gradient, facts=facts)
    return replace(whole, applied=whole.clipped_to(facts[0].clip_norm, like))


def weighted(parts: Sequence[Tensors], weights: Sequence[float]) -> Tensors:
    total: Tensors = {}
    for part, weight in zip(parts, weights, strict=True):
        for name, tensor in part.items():
            total[name] = total.get(name, 0) + tensor * weight
    return total


def total_norm(tensors: Tensors) -> float:
    return math.sqrt(sum(norm(tensor) ** 2 for tensor in tensors.values()))


def distance(one: Tensors, other: Tensors) -> float:
    return total_norm({name: one.get(name, 0.0) - other.get(name, 0.0) for name in {**one, **other}})  # type: ignore[misc]


def is_aligned(one: Tensors, other: Tensors) -> bool:
    """Whether two gradients point nearly the same way, so that they differ mostly by a factor."""
    product = sum(float(one[name] @ other[name]) for name in one.keys() & other.keys())
    return product > 0.8 * total_norm(one) * total_norm(other)


def shown_name(name: str) -> str:
    """A parameter's name without the region, and without its model where that is the first of its class."""
    model, _, rest = name.rpartition("@")[0].partition(":") if "@" in name else name.partition(":")
    return rest if model.endswith("#0") else f"{rest} of {model}"


def _whole(run: FinishedRun, kind: TensorKind, step: int) -> Tensors:
    """Copies of one region are averaged, and regions are added up."""
    copies: dict[str, list[Tensors]] = {}
    for rank in range(len(run.traces)):
        own = run.tensors(kind, step, rank)
        for key in own:
            copies.setdefault(key, []).append(own)
    whole: Tensors = {}
    for key, holders in copies.items():
        name, alike = key.rpartition("@")[0], [own[key] for own in holders if own[key].shape == holders[0][key].shape]
        whole[name] = whole.get(name, 0) + numpy.mean(alike, axis=0)
    return whole
