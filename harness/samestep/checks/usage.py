"""What a run used, as a result reports it, and how that differs between two stacks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated

from pydantic import Field

from samestep.checks import measuring, memory, traffic
from samestep.checks.measuring import Difference, Execute, measure, usages
from samestep.checks.run import Evidence, FinishedRun, NotApplicable, NothingToCompare
from samestep.records.finding import Finding
from samestep.records.job import Command, Job
from samestep.records.usage import Timeline

Size = Annotated[int, Field(ge=0, lt=2**63)]
Pair = tuple[FinishedRun, FinishedRun]
OnBoth = Callable[[Job], Pair]
_COMPARISONS: dict[str, Callable[[FinishedRun, FinishedRun], Difference]] = {
    "memory": memory.compare,
    "traffic": traffic.compare,
}


@dataclass(frozen=True)
class Usage:
    """What a run used. Each list goes by rank, and is empty if the run did not finish a step."""

    #: The most bytes that the rank held on its GPUs at once, from loading to the end of its last step.
    peak_bytes: list[Size] = field(default_factory=list)
    #: The bytes and the number of the collectives in the last step.
    collective_bytes: list[Size] = field(default_factory=list)
    collectives: list[Size] = field(default_factory=list)
    #: The memory over the last step. Only virtual devices record it.
    timelines: list[Timeline] = field(default_factory=list)

    @classmethod
    def of(cls, run: FinishedRun) -> Usage:
        ranks = usages(run)
        if not all(rank.steps for rank in ranks):
            return cls()
        return cls(
            [rank.peak_bytes for rank in ranks],
            [rank.steps[-1].collective_bytes for rank in ranks],
            [rank.steps[-1].collectives for rank in ranks],
            [rank.timeline for rank in ranks if rank.timeline],
        )


@dataclass(frozen=True)
class MeasuredUsage:
    """What the measuring runs of a comparison used. Their scale is larger than that of the case's own run."""

    base: Usage
    head: Usage


@dataclass
class ComparedUsage:
    """What `memory` and `traffic` found between two stacks, which of them applied, and why the other did not."""

    findings: list[Finding] = field(default_factory=list)
    savings: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    not_checked: dict[str, str] = field(default_factory=dict)
    measured: MeasuredUsage | None = None


def compare_usage(names: Sequence[str], evidence: Evidence, on_head: Execute, on_base: Execute) -> ComparedUsage:
    """Apply the named checks to measuring runs of the evidence's job, on the head and on the base."""

    def on_both(job: Job) -> Pair:
        return measure(on_head, job), measure(on_base, job, " on the base stack")

    try:
        if not evidence.run.outcome.completed:
            raise NothingToCompare("the run ended early")
        if isinstance(evidence.run.job.workload, Command):
            return _of_command(names, evidence, on_both)
        return _of_script(names, measuring.for_steps(evidence.run.job, measuring.STEPS), on_both)
    except NotApplicable as reason:
        return ComparedUsage(not_checked=dict.fromkeys(names, str(reason)))


def _of_script(names: Sequence[str], job: Job, on_both: OnBoth) -> ComparedUsage:
    """Weights, logits and the layers' activations each dominate one run, so that none of them hides another."""
    large = measuring.enlarged(job)
    try:
        compared = _judge(names, *on_both(measuring.with_few_rows(large)))
    except NothingToCompare:  # a trainer may need its whole batch
        compared = _judge(names, *on_both(large))
    if "memory" not in names or _peak_finding(compared.findings):
        return compared
    with contextlib.suppress(NothingToCompare):
        further = _judge(names, *on_both(measuring.with_real_vocabulary(job)))
        # The case's own size is quick, and tells whether the large model is worth running on whole batches.
        if not _peak_finding(further.findings) and _peak_finding(memory.compare(*on_both(job)).findings):
            further = _judge(names, *on_both(large))
        if finding := _peak_finding(further.findings):
            return replace(compared, findings=[finding, *compared.findings], measured=further.measured)
    return compared


def _peak_finding(findings: Sequence[Finding]) -> Finding | None:
    return next((finding for finding in findings if finding.signature == "memory:changed peak"), None)


def _of_command(names: Sequence[str], evidence: Evidence, on_both: OnBoth) -> ComparedUsage:
    pair = on_both(measuring.enlarged(evidence.run.job))
    compared = _judge(names, *pair)
    if not (compared.findings or compared.savings) or measuring.read_same_rows(*pair):
        return compared
    # Longer rows take more memory on any stack, so the difference counts only if it remains on the same rows.
    for job in measuring.on_recorded_rows(evidence):
        with contextlib.suppress(NothingToCompare):
            if measuring.read_same_rows(*(pair := on_both(job))):
                return _judge(names, *pair)
    raise NothingToCompare("the stacks could not be given the same rows")


def _judge(names: Sequence[str], head: FinishedRun, base: FinishedRun) -> ComparedUsage:
    if len(head.recordings) != len(base.recordings):
        raise NothingToCompare("the stacks start different numbers of ranks")
    sides = (replace(Usage.of(run), timelines=[]) for run in (base, head))
    compared = ComparedUsage(measured=MeasuredUsage(*sides))
    for name in names:
        try:
            difference = _COMPARISONS[name](head, base)
        except NothingToCompare as reason:
            compared.not_checked[name] = str(reason)
            continue
        compared.findings += difference.findings
        compared.savings += difference.savings
        compared.caveats += difference.caveats
        compared.checked.append(name)
    return compared
