"""Explaining the findings of a command, by running it and its reference once more under inspection."""

from __future__ import annotations

from collections.abc import Sequence

from samestep.checks.bounds import Bounds
from samestep.checks.commands.gaps import same_loss
from samestep.checks.commands.steps import StepNumbers, is_aligned, shown_name, total_norm
from samestep.checks.explain import stages
from samestep.checks.explain.difference import Difference, Inspected, inspected, ratio_of
from samestep.checks.gaps import norm
from samestep.checks.run import Evidence
from samestep.progress import Progress
from samestep.records.finding import Finding
from samestep.records.job import Job

_LOOKING = Progress("running", "running it again, to find the line")


def own_fault(evidence: Evidence, finding: Finding, again: Job) -> Finding:
    """Place a fault that the ranks show among themselves. `again` repeats the run that showed it."""
    run = None
    if finding.kind in ("ranks", "not finite", "learning rate") and finding.step:
        evidence.notify(_LOOKING)
        run = inspected(evidence.execute, again, "nan" if finding.kind == "not finite" else "numbers")
    placed = stages.within_one_run(finding, Inspected.of("this run", [run]))
    return stages.blamed([placed], "run", f"this run: {stages.SELF_EVIDENT}")[0]


def inspect_jobs(evidence: Evidence, name: str, jobs: Sequence[Job]) -> Inspected:
    evidence.notify(_LOOKING)
    return Inspected.of(name, [inspected(evidence.execute, job) for job in jobs])


def difference_in(
    finding: Finding, steps: Sequence[StepNumbers], right: Sequence[StepNumbers], bounds: Bounds
) -> Difference:
    step = finding.step or 1
    own, expected = steps[step - 1], right[step - 1]
    shared = [name for name in own.gradient if name in expected.gradient]
    return Difference(
        step,
        ratio_of(total_norm(own.gradient), total_norm(expected.gradient)),
        {shown_name(name): ratio_of(norm(own.gradient[name]), norm(expected.gradient[name])) for name in shared},
        in_loss=finding.kind != "update" and not same_loss(own.loss, expected.loss, bounds),
        in_gradient=finding.kind.removeprefix("changed ").startswith("gradient"),
        in_clipping=finding.kind.removeprefix("changed ").startswith("clipped"),
        bound=bounds.gradient_norm,
        turns=not is_aligned(own.gradient, expected.gradient),
    )
