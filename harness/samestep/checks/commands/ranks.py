"""The faults that the ranks of a command show among themselves, with no reference run."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy

from samestep.checks.commands.steps import recording_of, shown_name, steps_taken
from samestep.checks.gaps import norm
from samestep.checks.run import FinishedRun
from samestep.records.finding import Finding
from samestep.records.trace import TensorKind

#: Ranks may each scale the same reduced gradient by a norm that they summed in another order.
_GRADIENT_SLACK = 1e-5


def first_fault(run: FinishedRun) -> Finding | None:
    """The earliest fault. Whatever follows it is its effect."""
    return next(_faults(run), None)


def have_own_models(run: FinishedRun) -> bool:
    """Whether ranks that split a model by hand have different parts of it under one name."""
    first = run.tensors("weights", 0)
    for peer in recording_of(run).peers if recording_of(run).is_split_by_hand else ():
        weights, gradients = run.tensors("weights", 0, peer), [run.tensors("applied_gradient", 1, r) for r in (0, peer)]
        # Ranks that reduce a gradient between them mean to hold the same weights.
        for key in gradients[0].keys() & gradients[1].keys() & first.keys() & weights.keys():
            if first[key].shape != weights[key].shape:
                return True
            if norm(first[key] - weights[key]) and norm(gradients[0][key] - gradients[1][key]):
                return True
    return False


def _faults(run: FinishedRun) -> Iterator[Finding]:
    counts = [len(trace.steps) for trace in run.traces]
    if len(set(counts)) > 1:
        rank = counts.index(min(counts))
        message = (
            f"rank {rank} took {min(counts)} optimizer steps while rank {counts.index(max(counts))} took {max(counts)}"
        )
        yield Finding("parity", message, kind="steps", rank=rank)
    steps = range(1, steps_taken(run) + 1)
    trained = {
        key for step in steps for rank in range(len(counts)) for key in run.tensors("applied_gradient", step, rank)
    }
    if not trained:
        message = "the optimizer was handed no gradient; its parameters are not those that the model computes with"
        yield Finding("parity", message, kind="no movement", step=1)
    names = set() if have_own_models(run) else {key.rpartition("@")[0] for key in trained}
    yield from _drift(run, "weights", 0, names, "the ranks start from different weights")
    for step in steps:
        yield from _not_finite(run, step)
        if not any((facts := trace.steps[step - 1].facts) and facts.reduces_in_step for trace in run.traces):
            words = "the ranks drift apart: they apply different gradients"
            yield from _drift(run, "applied_gradient", step, names, words)
        yield from _rates_apart(run, step)
        yield from _drift(run, "weights", step, names, "the ranks drift apart: their weights differ")


def _not_finite(run: FinishedRun, step: int) -> Iterator[Finding]:
    """Losses come first, since a reduced gradient spreads one rank's NaN to all."""
    numbers = [("the loss", trace.rank, trace.steps[step - 1].loss or 0.0) for trace in run.traces]
    kinds: dict[TensorKind, str] = {"applied_gradient": "the gradient of ", "weights": ""}
    for kind, words in kinds.items():
        for trace in run.traces:
            tensors = run.tensors(kind, step, trace.rank)
            # A parameter may hold infinity on purpose, as a mask, so only one that has turned counts.
            before = run.tensors("weights", 0, trace.rank) if kind == "weights" else {}
            healthy = (key for key in tensors if key not in before or math.isfinite(norm(before[key])))
            numbers += [(words + shown_name(key), trace.rank, norm(tensors[key])) for key in healthy]
    for what, rank, number in numbers:
        if not math.isfinite(number):
            message = f"{what} is {'NaN' if math.isnan(number) else 'infinite'}"
            yield Finding("parity", message, kind="not finite", rank=rank, step=step)


def _drift(run: FinishedRun, kind: TensorKind, step: int, trained: set[str], words: str) -> Iterator[Finding]:
    """Ranks that hold the same elements of a trained parameter must hold the same numbers."""
    first: dict[str, tuple[int, numpy.ndarray]] = {}
    for rank in range(len(run.traces)):
        apart = []
        for key, own in run.tensors(kind, step, rank).items():
            other_rank, other = first.setdefault(key, (rank, own))
            if key.rpartition("@")[0] in trained and own.shape == other.shape:
                gap = norm(own - other)
                if gap > _GRADIENT_SLACK * norm(other) * (kind != "weights"):
                    apart.append((key, other_rank, gap / max(norm(other), norm(own))))
        if apart:
            key, other_rank, share = apart[0]
            message = f"{words}; {shown_name(key)} differs from rank {other_rank}'s by {100 * share:.3g}%"
            details = (("also", f"{len(apart) - 1} more parameters"),) if len(apart) > 1 else ()
            yield Finding("parity", message, kind="ranks", rank=rank, step=step or None, details=details)


def _rates_apart(run: FinishedRun, step: int) -> Iterator[Finding]:
    first, *others = (trace.steps[step - 1].facts for trace in run.traces)
    for rank, facts in enumerate(others, start=1):
        if first and facts and not same_rates(facts.learning_rates, first.learning_rates):
            rates = f"{in_words(facts.learning_rates)}, against {in_words(first.learning_rates)} on rank 0"
            message = f"the ranks drift apart: the learning rate is {rates}"
            yield Finding("parity", message, kind="learning rate", rank=rank, step=step)


def same_rates(rates: list[float], others: list[float]) -> bool:
    """A rank may hold nothing of some parameter group, and so lack its rate."""
    fewer, more = sorted((rates, others), key=len)
    return all(any(math.isclose(rate, other, rel_tol=1e-6) for other in more) for rate in fewer)


def in_words(rates: list[float]) -> str:
    return " and ".join(f"{rate:.6g}" for rate in rates)
