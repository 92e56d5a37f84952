"""Explaining a finding, by making its run and the reference once more under inspection."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from samestep.checks.compare.differences import same_loss
from samestep.checks.compare.numbers import StepNumbers
from samestep.checks.compare.tensors import is_aligned, norm, shown_name, total_norm
from samestep.checks.compare.tolerances import Tolerances
from samestep.checks.explain import stages
from samestep.checks.explain.inspected import Difference, Inspected, ratio_of
from samestep.checks.run import Evidence, FinishedRun
from samestep.errors import CannotRun
from samestep.records.finding import Finding, Kind
from samestep.records.inspection import Purpose
from samestep.records.job import Job

#: What a message calls one side of a difference, and the jobs that stand for its ranks.
Named = tuple[str, Sequence[Job]]


def inspect(evidence: Evidence, name: str, jobs: Sequence[Job], purpose: Purpose = "numbers") -> Inspected:
    """Run the jobs under inspection. A finding stands whether or not that works."""

    def inspected(job: Job) -> FinishedRun | None:
        try:
            run = evidence.execute(replace(job, inspection=purpose))
        except CannotRun:
            return None
        return run if run.outcome.completed else None

    evidence.tell("running it again, to find the line")
    return Inspected.of(name, [inspected(job) for job in jobs])


def own_fault(evidence: Evidence, finding: Finding, again: Job) -> Finding:
    """Place a fault that needed no reference to be seen. `again` repeats the run that showed it."""
    run = Inspected("this run")
    if finding.kind in (Kind.RANKS, Kind.NOT_FINITE, Kind.LEARNING_RATE, Kind.FROZEN_WEIGHTS) and finding.step:
        run = inspect(evidence, run.name, [again], "nan" if finding.kind == Kind.NOT_FINITE else "numbers")
    return stages.blamed([stages.within_one_run(finding, run)], "run", f"this run: {stages.SELF_EVIDENT}")[0]


def between(
    evidence: Evidence, findings: Sequence[Finding], wrong: Named, right: Named, difference: Difference
) -> list[Finding]:
    """Inspect both sides, and give the findings of one difference their stage and their line."""
    if (stage := stages.stage_of_kind(findings[0])) and stage != "schedule":
        return [stages.placed(finding, stage) for finding in findings]
    return stages.between(findings, inspect(evidence, *wrong), inspect(evidence, *right), difference)


def difference_in(
    findings: Sequence[Finding], steps: Sequence[StepNumbers], right: Sequence[StepNumbers], tolerances: Tolerances
) -> Difference:
    step, kinds = findings[0].step or 1, {finding.kind for finding in findings}
    own, expected = steps[step - 1], right[step - 1]
    shared = [name for name in own.gradient if name in expected.gradient]
    # A loop may scale its loss and make up for that in the gradient, unless the losses were meant to be equal.
    is_same_loss = Kind.LOSS not in kinds and same_loss(own.loss, expected.loss, tolerances)
    return Difference(
        step,
        ratio_of(total_norm(own.gradient), total_norm(expected.gradient)),
        {shown_name(name): ratio_of(norm(own.gradient[name]), norm(expected.gradient[name])) for name in shared},
        in_loss=Kind.UPDATE not in kinds and not is_same_loss,
        in_gradient=bool(kinds & {Kind.GRADIENT, Kind.GRADIENT_NORM}),
        in_clipping=bool(kinds & {Kind.CLIPPED_GRADIENT, Kind.CLIPPED_GRADIENT_NORM}),
        tolerance=tolerances.gradient_norm,
        turns=not is_aligned(own.gradient, expected.gradient),
    )
