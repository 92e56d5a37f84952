"""The faults that the ranks of a run show among themselves, with no reference run."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy

from samestep.checks.compare.numbers import steps_taken
from samestep.checks.compare.tensors import norm, shown_name
from samestep.checks.run import FinishedRun
from samestep.records.finding import Finding, Kind, Stage
from samestep.records.recording import TensorKind

#: Ranks may each scale the same reduced gradient by a norm that they summed in another order.
_GRADIENT_SLACK = 1e-5


def first_fault(run: FinishedRun) -> Finding | None:
    """The earliest fault. Whatever follows it is its effect."""
    return next(_faults(run), None)


def have_own_models(run: FinishedRun) -> bool:
    """Whether ranks that split a model by hand have different parts of it under one name."""
    first = run.tensors("weights", 0)
    for peer in run.recording.peers if run.recording.is_split_by_hand else ():
        weights, gradients = run.tensors("weights", 0, peer), [run.tensors("applied_gradient", 1, r) for r in (0, peer)]
        # Ranks that reduce a gradient between them mean to hold the same weights.
        for key in gradients[0].keys() & gradients[1].keys() & first.keys() & weights.keys():
            if first[key].shape != weights[key].shape:
                return True
            if norm(first[key] - weights[key]) and norm(gradients[0][key] - gradients[1][key]):
                return True
    return False


def _faults(run: FinishedRun) -> Iterator[Finding]:
    counts = [len(recording.steps) for recording in run.recordings]
    if len(set(counts)) > 1:
        rank = counts.index(min(counts))
        message = (
            f"rank {rank} took {min(counts)} optimizer steps while rank {counts.index(max(counts))} took {max(counts)}"
        )
        yield Finding("parity", message, kind=Kind.STEPS, rank=rank)
    if (due := min(run.intent.steps or 0, run.job.steps or 0)) > min(counts) and not run.job.replay:
        yield Finding("parity", f"{min(counts)} steps were taken instead of {due}", kind=Kind.STEPS, rank=0)
    steps = range(1, steps_taken(run) + 1)
    trained = {
        key for step in steps for rank in range(len(counts)) for key in run.tensors("applied_gradient", step, rank)
    }
    if not trained:
        message = "the optimizer was handed no gradient; its parameters are not those that the model computes with"
        yield Finding("parity", message, kind=Kind.NO_MOVEMENT, step=1)
    names = set() if have_own_models(run) else {key.rpartition("@")[0] for key in trained}
    yield from _drift(run, "weights", 0, names, "the ranks start from different weights")
    for step in steps:
        yield from _not_finite(run, step)
        if not any(recording.steps[step - 1].reduces_in_step for recording in run.recordings):
            words = "the ranks drift apart: they apply different gradients"
            yield from _drift(run, "applied_gradient", step, names, words)
        yield from _rates_apart(run, step)
        yield from _drift(run, "weights", step, names, "the ranks drift apart: their weights differ")
    updates = (u for step in steps for rank in range(len(counts)) for u in run.tensors("update", step, rank).values())
    is_warming_up = not any(any(step.learning_rates) for step in run.recording.steps)
    if run.intent.is_exact and not is_warming_up and not any(update.any() for update in updates):
        yield Finding("parity", f"no weight moved in {len(steps)} steps", kind=Kind.NO_MOVEMENT)


def moved_although_frozen(run: FinishedRun, alone: FinishedRun | None) -> Finding | None:
    """Scripts update a reference model or an average on purpose, so what moves in one process too does not count."""
    steps, ranks = range(1, steps_taken(run) + 1), range(len(run.recordings))
    keys = (key for step in steps for rank in ranks for key in run.tensors("applied_gradient", step, rank))
    meant = {key.rpartition("@")[0] for key in keys} | set(alone.recording.moved if alone else ())
    for recording in run.recordings:
        for name in sorted(recording.moved.keys() - meant):
            role = recording.roles.get(f"{name.partition(':')[0]}:")
            what = f"the {role} model's frozen weights" if role else "weights that no optimizer trains"
            message = f"a frozen model moved: {what} changed, such as {shown_name(name)}"
            return Finding("parity", message, kind=Kind.FROZEN_WEIGHTS, rank=recording.rank, step=recording.moved[name])
    return None


def _not_finite(run: FinishedRun, step: int) -> Iterator[Finding]:
    """Losses come first, since a reduced gradient spreads one rank's NaN to all."""
    numbers: list[tuple[str, Stage, int, float]] = [
        ("the loss", "loss", recording.rank, recording.steps[step - 1].loss or 0.0) for recording in run.recordings
    ]
    kinds: list[tuple[TensorKind, str, Stage]] = [
        ("applied_gradient", "the gradient of ", "backward"),
        ("weights", "", "optimizer"),
    ]
    for kind, words, stage in kinds:
        for recording in run.recordings:
            tensors = run.tensors(kind, step, recording.rank)
            # A parameter may hold infinity on purpose, as a mask, so only one that has turned counts.
            before = run.tensors("weights", 0, recording.rank) if kind == "weights" else {}
            healthy = (key for key in tensors if key not in before or math.isfinite(norm(before[key])))
            numbers += [(words + shown_name(key), stage, recording.rank, norm(tensors[key])) for key in healthy]
    for what, stage, rank, number in numbers:
        if not math.isfinite(number):
            message = f"{what} is {'NaN' if math.isnan(number) else 'infinite'}"
            yield Finding("parity", message, kind=Kind.NOT_FINITE, rank=rank, step=step, stage=stage)


def _drift(run: FinishedRun, kind: TensorKind, step: int, trained: set[str], words: str) -> Iterator[Finding]:
    """Ranks that hold the same elements of a trained parameter must hold the same numbers."""
    first: dict[str, tuple[int, numpy.ndarray]] = {}
    for rank in range(len(run.recordings)):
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
            yield Finding("parity", message, kind=Kind.RANKS, rank=rank, step=step or None, details=details)


def _rates_apart(run: FinishedRun, step: int) -> Iterator[Finding]:
    first, *others = (recording.steps[step - 1] for recording in run.recordings)
    for rank, own in enumerate(others, start=1):
        if not same_rates(own.learning_rates, first.learning_rates):
            rates = f"{in_words(own.learning_rates)}, against {in_words(first.learning_rates)} on rank 0"
            message = f"the ranks drift apart: the learning rate is {rates}"
            yield Finding("parity", message, kind=Kind.LEARNING_RATE, rank=rank, step=step)


def same_rates(rates: list[float], others: list[float]) -> bool:
    """A rank may hold nothing of some parameter group, and so lack its rate."""
    fewer, more = sorted((rates, others), key=len)
    return all(any(math.isclose(rate, other, rel_tol=1e-6) for other in more) for rate in fewer)


def in_words(rates: list[float]) -> str:
    return " and ".join(f"{rate:.6g}" for rate in rates)
