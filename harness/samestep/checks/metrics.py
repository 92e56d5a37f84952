"""`metrics`: every number that a Trainer logs or evaluates is the one that a simpler run reports."""

from __future__ import annotations

import math
from collections.abc import Iterator

from samestep.checks.bounds import bounds_for
from samestep.checks.commands import evaluating
from samestep.checks.differences import not_training
from samestep.checks.explain import stages, trainers
from samestep.checks.explain.trainers import Named
from samestep.checks.gaps import OF_THE_MACHINE, Gap
from samestep.checks.parity import describe_run
from samestep.checks.run import Evidence, FinishedRun, NothingToCompare
from samestep.records.finding import Finding
from samestep.records.job import Job

#: Some Trainers round what they log to four decimals.
_ROUNDING = 2e-4
_MOST_FINDINGS = 3
#: One pair of runs shows only the size of such a spread. Beyond this share of the number, it is no longer the cause.
_SPREADS, _UNEVEN_BATCHES = 10, 0.05

check_command = evaluating.check


def check(evidence: Evidence) -> list[Finding]:
    run = evidence.run
    names = [name for name in run.traces[0].metrics if not OF_THE_MACHINE.search(name)]
    if not names:
        raise NothingToCompare("no Trainer logged a number")
    if any(finding.check == "parity" for finding in evidence.findings) or any(not_training(run)):
        raise NothingToCompare("the training itself differs, and its numbers with it")
    if evidence.why_no_reference or evidence.reference is run or evidence.reference.failure:
        raise NothingToCompare("no simpler run equals this one")
    differing = {name: gap for name in names if (gap := _first_gap(run, evidence.reference, name))}
    for job in _other_equals(evidence) if differing else ():
        if differing and not (other := evidence.run_of(job)).failure:
            # A mean of means trains otherwise on other micro-batches, so only its first step can be compared.
            last = None if evidence.reference_kind == "full_batch" else 1
            differing = {name: gap for name, gap in differing.items() if _first_gap(run, other, name, last)}
            differing = {name: gap for name, gap in differing.items() if not _depends_on_batches(gap, other)}
    if not differing:
        return []
    where = describe_run(evidence.reference)
    findings = [
        Finding(
            "metrics",
            f"the logged {name} is {gap.value:.7g}, against {gap.expected:.7g} in {where}",
            kind=name,
            step=gap.step,
            numbers=gap.numbers,
        )
        for name, gap in list(differing.items())[:_MOST_FINDINGS]
    ]
    sides = Named("this run", run, evidence.execute), Named(where, evidence.reference, evidence.execute)
    return stages.blamed(trainers.misreported(findings, *sides), "run", "this run: no plainer run logs what it logs")


def _other_equals(evidence: Evidence) -> Iterator[Job]:
    """A trainer may average a metric over the ranks' rows together, or over each micro-batch apart."""
    job = evidence.run.job
    together = job.in_one_process(job.grad_accum)
    if any(name.startswith("eval_") for name in evidence.run.traces[0].metrics):
        together = together.with_settings(evaluation_factor=job.layout.data_parallel_size)
    if evidence.reference_kind != "same_ranks":
        yield together
        yield job.reference("micro_batches")


def _depends_on_batches(gap: Gap, other: FinishedRun) -> bool:
    """Whether two plain runs differ about as much, as they do in a mean of means over batches that are drawn anew."""
    spread = abs(other.traces[0].metrics.get(gap.quantity, {}).get(str(gap.step), math.nan) - gap.expected)
    return gap.gap <= _SPREADS * spread <= _UNEVEN_BATCHES * abs(gap.expected)


def _first_gap(run: FinishedRun, other: FinishedRun, name: str, last: int | None = None) -> Gap | None:
    own, expected = run.traces[0].metrics[name], other.traces[0].metrics.get(name, {})
    pairs = [(int(step), own[step], expected[step]) for step in own if step in expected and int(step) <= (last or 1e9)]
    share = max(bounds_for(run.job).update, _ROUNDING)
    gaps = [
        Gap(name, step, value, target, abs(value - target), share * max(1.0, abs(target)))
        for step, value, target in pairs
        if not (math.isnan(value) and math.isnan(target)) and value != target
    ]
    beyond = [gap for gap in gaps if not gap.is_within_bound]
    # An accuracy jumps where rounding tips one comparison. That is rare in fp32, and common in fewer bits.
    if all(0 <= value <= 1 and 0 <= target <= 1 for _, value, target in pairs) and (
        share > _ROUNDING or len(beyond) < min(2, len(pairs))
    ):
        return None
    return beyond[0] if beyond else None
