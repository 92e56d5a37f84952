"""Settling by a third run whether a run or its declared reference is the wrong one."""

from __future__ import annotations

import contextlib
import math

from samestep.checks.compare import textbook
from samestep.checks.compare.numbers import StepNumbers, numbers_of
from samestep.checks.compare.replays import Replays
from samestep.checks.compare.tensors import total_norm
from samestep.checks.explain.inspected import Difference, ratio_of
from samestep.checks.run import Evidence, FinishedRun, NotApplicable
from samestep.records.finding import Side

#: A side is right if the other is this many times further from the third run.
_FURTHER = 3
#: A mean of means is seldom further than this from the mean over all rows, as the logarithm of their ratio.
_UNEVEN_BATCHES = 0.2
PLAIN = "this run, since its reference in one process is taken to be right"


def wrong_side(
    evidence: Evidence, replays: Replays, subject: FinishedRun, expected: list[StepNumbers], difference: Difference
) -> tuple[Side, str]:
    """Return the wrong side of a difference between the subject and its reference, and how that is known."""
    kind, index = replays.declared_kind, difference.step - 1
    if kind is None or not (difference.in_loss or difference.in_gradient):
        return "run", PLAIN
    own, third, name, noise = numbers_of(subject)[index], None, "", 2 * difference.tolerance
    if kind == "full_batch" and not index:
        with contextlib.suppress(NotApplicable):
            third, name = textbook.numbers_like(textbook.first_step(evidence), own), textbook.NAME
    elif kind == "micro_batches" and (whole := replays.full_batch(subject)):
        third, name, noise = whole.steps[index], "one full batch", _UNEVEN_BATCHES
    if third:
        of_run, of_reference = _distance(own, third), _distance(expected[index], third)
        if of_run > max(noise, _FURTHER * of_reference):
            return "run", f"this run: {name} sides with the reference"
        if of_reference > max(noise, _FURTHER * of_run):
            return "reference", f"the reference: {name} sides with this run"
        if min(of_run, of_reference) > noise:
            return "both", f"both runs: {name} agrees with neither"
    if kind == "micro_batches":
        return "unknown", "unknown: no third run is plainer than both and near enough to one of them"
    return "run", PLAIN if kind == "full_batch" else "this run: it is not the mean of the ranks' own gradients"


def _distance(side: StepNumbers, third: StepNumbers) -> float:
    gradient = ratio_of(total_norm(side.gradient), total_norm(third.gradient))
    loss = abs(side.loss - third.loss) / max(1.0, abs(side.loss), abs(third.loss))
    return max(abs(math.log(gradient)) if gradient else math.inf, loss)
