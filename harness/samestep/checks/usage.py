"""What a run used, as a result reports it, and how that differs between two stacks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated

from pydantic import Field

from samestep.checks import measuring, memory, traffic
from samestep.checks.measuring import Difference, Execute, measure, usages
from samestep.checks.run import Evidence, FinishedRun, NotApplicable, NothingToCompare
from samestep.records.finding import Finding
from samestep.records.usage import Timeline

Size = Annotated[int, Field(ge=0, lt=2**63)]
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
    """What the measuring runs of a comparison used. They are made at full size, with hollow tensors."""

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
    """Apply the named checks to runs of the evidence's job at full size, on the head and on the base."""

    try:
        if not evidence.run.outcome.completed:
            raise NothingToCompare("the run ended early")
        job = measuring.at_full_size(evidence.run.job)
        head, base = measure(on_head, job), measure(on_base, job, " on the base stack")
        compared = _judge(names, head, base)
        own, other = (math.prod(measuring.largest_inputs(run)) for run in (head, base))
        # Longer rows take more memory on any stack.
        if (compared.findings or compared.savings) and abs(own - other) > measuring.TOLERANCE / 3 * other:
            raise NothingToCompare(f"the longest batch has {own:,} elements, and {other:,} on the base stack")
        return compared
    except NotApplicable as reason:
        return ComparedUsage(not_checked=dict.fromkeys(names, str(reason)))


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
