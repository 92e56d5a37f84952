"""The same job on two stacks, or on two kinds of device."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from samestep.checks.bounds import bounds_for
from samestep.checks.differences import differences, not_training
from samestep.checks.gaps import step_gaps
from samestep.checks.run import Curves, Evidence, FinishedRun
from samestep.records.finding import Finding
from samestep.records.job import Job


@dataclasses.dataclass(frozen=True)
class Compared:
    """The result of holding a run against the same on a base."""

    findings: list[Finding] = dataclasses.field(default_factory=list)
    #: The largest gap in each quantity: absolute for the loss, and otherwise relative.
    gaps: dict[str, float] = dataclasses.field(default_factory=dict)
    base_curves: Curves = dataclasses.field(default_factory=lambda: Curves([], []))
    #: Why the base has no numbers, and whether that is because it cannot run such a case at all.
    obstacle: str | None = None
    is_unsupported: bool = False


def compare(evidence: Evidence, on_base: Callable[[Job], FinishedRun], name: str) -> Compared:
    head, base = evidence.run, on_base(evidence.run.job)
    fault = base.failure or (next(not_training(base), None) if base.outcome.completed else None)
    if obstacle := fault.message if fault else base.outcome.unsupported:
        return Compared(base_curves=base.curves, obstacle=obstacle, is_unsupported=not fault)
    if not head.outcome.completed or any(not_training(head)):
        return Compared(base_curves=base.curves)  # its own findings say why
    findings = differences(head, base, bounds_for(head.job), name)
    largest: dict[str, float] = {}
    if not any(finding.kind == "trained parameters" for finding in findings):
        for step in range(1, head.job.steps + 1):
            for gap in step_gaps(head, base, step, bounds_for(head.job)):
                size = gap.gap if gap.quantity == "loss" else gap.gap / (max(gap.expected, gap.value) or 1)
                largest[gap.quantity] = max(size, largest.get(gap.quantity, 0.0))
    # Kinds of their own, so that a search can tell a change between stacks from a fault within one.
    findings = [dataclasses.replace(finding, kind=f"changed {finding.kind}") for finding in findings]
    return Compared(findings, largest, base.curves)


def compare_verdicts(real: Sequence[Finding], virtual: Sequence[Finding]) -> list[Finding]:
    on_real, on_virtual = (sorted({finding.signature for finding in side}) for side in (real, virtual))
    if on_real == on_virtual:
        return []
    words = [f"fails {' and '.join(found)}" if found else "passes" for found in (on_real, on_virtual)]
    message = f"the verdicts differ: it {words[0]} on real GPUs and {words[1]} on virtual ones"
    details = tuple(("virtual", f"{finding.check}: {finding.message}") for finding in virtual)
    return [Finding("parity", message, kind="changed verdict", details=details)]
