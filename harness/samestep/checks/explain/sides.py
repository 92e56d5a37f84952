"""Settling by a third run whether a trainer's run or its reference is the wrong one."""

from __future__ import annotations

import contextlib
import math

from samestep.checks import textbook
from samestep.checks.bounds import bounds_for
from samestep.checks.explain.difference import ratio_of
from samestep.checks.explain.stages import stage_of_kind
from samestep.checks.explain.trainers import difference_between
from samestep.checks.run import Evidence, FinishedRun, NotApplicable
from samestep.records.finding import Finding, Side

#: A side is right if the other is this many times further from the third run.
_FURTHER = 3
#: A mean of means is seldom further than this from the mean over all rows, as the logarithm of their ratio.
_UNEVEN_BATCHES = 0.2


def wrong_side(evidence: Evidence, finding: Finding) -> tuple[Side, str]:
    """The wrong side of a finding of the run against its reference, and how that is known."""
    run, reference, step = evidence.run, evidence.reference, finding.step or 1
    kind, difference = evidence.reference_kind, difference_between(run, reference, step)
    is_in_numbers = not stage_of_kind(finding) and (difference.in_loss or difference.in_gradient)
    third, name, noise = None, "", 2 * bounds_for(run.job).gradient_norm
    with contextlib.suppress(NotApplicable):
        if is_in_numbers and kind == "full_batch" and step == 1:
            third, name = textbook.first_step(evidence, run), textbook.NAME
        elif is_in_numbers and kind == "micro_batches":
            third, name, noise = evidence.run_of(run.job.reference("full_batch")), "one full batch", _UNEVEN_BATCHES
    if third and third.outcome.completed and len(third.traces[0].steps) >= step:
        own, other = (_distance(side, third, step) for side in (run, reference))
        if own > max(noise, _FURTHER * other):
            return "run", f"this run: {name} sides with the reference"
        if other > max(noise, _FURTHER * own):
            return "reference", f"the reference: {name} sides with this run"
        if min(own, other) > noise:
            return "both", f"both runs: {name} agrees with neither"
    if reference.job.ranks == 1 and (reference.job.grad_accum == 1 or not is_in_numbers):
        return "run", "this run: its reference is as plain as a run can be"
    return "unknown", "unknown: no third run is plainer than both and near enough to one of them"


def _distance(side: FinishedRun, third: FinishedRun, step: int) -> float:
    pairs = [(run.unclipped_norm(step), run.curves.loss[step - 1]) for run in (side, third)]
    gradient = ratio_of(pairs[0][0], pairs[1][0])
    loss = abs(pairs[0][1] - pairs[1][1]) / max(1.0, abs(pairs[0][1]), abs(pairs[1][1]))
    return max(abs(math.log(gradient)) if gradient else math.inf, loss)
