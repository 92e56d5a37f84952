"""The same job on two stacks, or on two kinds of device."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from samestep.checks.bounds import bounds_for
from samestep.checks.differences import differences, not_training
from samestep.checks.gaps import step_gaps
from samestep.checks.run import FinishedRun
from samestep.records.finding import Finding


def why_incomparable(base: FinishedRun) -> str | None:
    fault = base.failure or (next(not_training(base), None) if base.outcome.completed else None)
    return fault.message if fault else base.outcome.unsupported


def compare(
    head: FinishedRun, base: FinishedRun, name: str = "the base stack"
) -> tuple[list[Finding], dict[str, float]]:
    """Findings, and the largest gap in each quantity: absolute for the loss, and otherwise relative."""
    if not head.outcome.completed or any(not_training(head)):
        return [], {}  # its own findings say why
    findings = differences(head, base, bounds_for(head.job), name)
    largest: dict[str, float] = {}
    if not any(finding.kind == "trained parameters" for finding in findings):
        for step in range(1, head.job.steps + 1):
            for gap in step_gaps(head, base, step, bounds_for(head.job)):
                size = gap.gap if gap.quantity == "loss" else gap.gap / (max(gap.expected, gap.value) or 1)
                largest[gap.quantity] = max(size, largest.get(gap.quantity, 0.0))
    # Kinds of their own, so that a search can tell a change between stacks from a fault within one.
    return [dataclasses.replace(finding, kind=f"changed {finding.kind}") for finding in findings], largest


def compare_verdicts(real: Sequence[Finding], virtual: Sequence[Finding]) -> list[Finding]:
    """By check alone: CUDA's own error does not name the operation as virtual devices do."""
    on_real, on_virtual = (sorted({finding.check for finding in side}) for side in (real, virtual))
    if on_real == on_virtual:
        return []
    words = [f"fails {' and '.join(checks)}" if checks else "passes" for checks in (on_real, on_virtual)]
    message = f"the verdicts differ: it {words[0]} on real GPUs and {words[1]} on virtual ones"
    details = tuple(("virtual", f"{finding.check}: {finding.message}") for finding in virtual)
    return [Finding("parity", message, kind="changed verdict", details=details)]
