"""The same job on two stacks."""

from __future__ import annotations

import dataclasses

from samestep.checks.bounds import bounds_for
from samestep.checks.differences import differences, not_training
from samestep.checks.gaps import step_gaps
from samestep.checks.run import FinishedRun
from samestep.records.finding import Finding

_BASE = "the base stack"


def why_incomparable(base: FinishedRun) -> str | None:
    fault = base.ending or (next(not_training(base), None) if base.completed else None)
    return fault.message if fault else base.unsupported


def compare(head: FinishedRun, base: FinishedRun) -> tuple[list[Finding], dict[str, float]]:
    """Findings, and the largest gap in each quantity: absolute for the loss, and otherwise relative."""
    if not head.completed or any(not_training(head)):
        return [], {}  # its own findings say why
    findings = differences(head, base, bounds_for(head.job), _BASE)
    largest: dict[str, float] = {}
    if not any(finding.kind == "trained parameters" for finding in findings):
        for step in range(1, head.job.steps + 1):
            for gap in step_gaps(head, base, step, bounds_for(head.job)):
                size = gap.gap if gap.quantity == "loss" else gap.gap / (max(gap.expected, gap.value) or 1)
                largest[gap.quantity] = max(size, largest.get(gap.quantity, 0.0))
    # Kinds of their own, so that a search can tell a change between stacks from a fault within one.
    return [dataclasses.replace(finding, kind=f"changed {finding.kind}") for finding in findings], largest
