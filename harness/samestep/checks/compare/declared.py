"""What follows from the reference that a script has declared, beyond the comparison with that reference."""

from __future__ import annotations

import math
from dataclasses import replace

from samestep.checks.compare.differences import differences
from samestep.checks.compare.gaps import SPREADS, Gap
from samestep.checks.compare.numbers import StepNumbers, numbers_of
from samestep.checks.compare.replays import Reference, Replays
from samestep.checks.compare.tensors import norm, total_norm, weighted
from samestep.checks.compare.tolerances import Tolerances
from samestep.checks.explain import inspecting, lines, stages
from samestep.checks.explain.inspected import ratio_of
from samestep.checks.run import Evidence, FinishedRun, NotApplicable
from samestep.records.finding import Finding, Kind
from samestep.records.job import Job

#: A router's term that is counted once more or half as often is off by more than this share of it.
_MISCOUNTED = 0.4


def router_findings(
    evidence: Evidence, replays: Replays, subject: FinishedRun, tolerances: Tolerances
) -> list[Finding]:
    """Apart from the router's term, the first loss is that of the full batch. The term must be in it as often."""
    own = numbers_of(subject)[0]
    if subject.intent.reference != "full_batch" or not own.router_loss:
        return []
    whole = _required(replays.full_batch(subject), replays)
    expected = whole.steps[0].loss - whole.steps[0].router_loss + own.router_loss
    tolerance = max(_MISCOUNTED * abs(own.router_loss), tolerances.loss * max(1.0, abs(expected)))
    if (gap := Gap.of_numbers("router loss", 1, own.loss, expected, tolerance)).is_tolerated:
        return []
    times = 1 + (own.loss - expected) / own.router_loss
    message = (
        f"the router's loss is counted {times:.2g} times: the loss is {own.loss:.7g}, "
        f"against {expected:.7g} with the router's {own.router_loss:.4g} in it once, as in one process"
    )
    finding = Finding("parity", message, kind=gap.quantity, step=1, numbers=gap.numbers)
    return _explained(finding, evidence, replays.repeating(subject), whole.run.job, times)


def window_findings(
    evidence: Evidence, replays: Replays, subject: FinishedRun, tolerances: Tolerances
) -> list[Finding]:
    """Steps that share one batch of samples have, on average, the gradient of one step on all of that batch."""
    steps = subject.intent.steps_per_sample
    if steps == 1:
        return []
    sides = replays.window(steps)
    if not sides:
        evidence.notes.append("the steps that share their samples could not be held against one larger step")
        return []
    apart: list[StepNumbers] = numbers_of(sides[0])
    size = total_norm(weighted([step.gradient for step in apart], [1 / steps] * steps))
    expected = total_norm(numbers_of(sides[1])[0].gradient)
    gap = Gap.of_numbers("sampling window", 1, size, expected, tolerances.parameter * expected)
    if gap.is_tolerated or math.isnan(gap.gap):
        return []
    message = (
        f"the gradient depends on how many steps share their samples: over {steps} such steps, the norm of its mean "
        f"is {size:.7g}, against {expected:.7g} in one step on all of them"
    )
    finding = Finding("parity", message, kind=gap.quantity, step=1, numbers=gap.numbers)
    return _explained(finding, evidence, sides[0].job, sides[1].job, ratio_of(size, expected))


def with_measured_noise(
    replays: Replays, subject: FinishedRun, reference: Reference, tolerances: Tolerances
) -> Tolerances:
    """A gradient in which large terms cancel is mostly rounding. It then differs in one process too, in another order.

    That is measured only if single parameters are all that differs.
    """
    found = differences(numbers_of(subject), reference.steps, tolerances, "", losses=True)
    if [each.kind for each in found] != [Kind.GRADIENT] or not (other := replays.reordered(subject, reference)):
        return tolerances
    noise: dict[str, float] = {}
    for one, again in zip(reference.steps, other.steps, strict=True):
        most = tolerances.gradient_norm * total_norm(one.gradient)  # beyond this, the order itself is at fault
        for name in one.gradient.keys() & again.gradient.keys():
            spread = SPREADS * norm(one.gradient[name] - again.gradient[name])
            noise[name] = max(noise.get(name, 0.0), min(spread, most))
    return replace(tolerances, noise=noise)


def reference_of(replays: Replays, subject: FinishedRun) -> Reference:
    return _required(replays.declared(subject), replays)


def _required(reference: Reference | None, replays: Replays) -> Reference:
    if reference is None:
        raise NotApplicable(f"its reference could not be made: {replays.obstacles[-1]}")
    return reference


def _explained(finding: Finding, evidence: Evidence, wrong: Job, right: Job, ratio: float) -> list[Finding]:
    own, other = (
        inspecting.inspect(evidence, "this run", [wrong]),
        inspecting.inspect(evidence, "one full batch", [right]),
    )
    placed = stages.placed(finding, "loss", lines.in_loss(own, other, 1, ratio))
    return stages.blamed([placed], "run", "this run: one full batch is as plain as a run can be")
