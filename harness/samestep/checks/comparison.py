"""The same job on two stacks, or on two kinds of device."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from samestep.checks import oracle, parity, textbook
from samestep.checks.bounds import bounds_for
from samestep.checks.differences import differences, different_inputs, not_training
from samestep.checks.explain import stages, trainers
from samestep.checks.explain.trainers import Named
from samestep.checks.gaps import step_gaps
from samestep.checks.run import Curves, Evidence, FinishedRun, NotApplicable
from samestep.records.finding import Finding, Side
from samestep.records.job import Job

FIXED = "; the base was wrong, and this release fixes it"
_UNKNOWN = "unknown: no third run tells the two apart, so the change may be meant"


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
    if findings:
        findings = _explained(findings, Evidence(head, evidence.execute), Evidence(base, on_base))
    if findings and findings[0].is_fixed:  # a fix must not hide another change behind it
        later = (different_inputs(head, base, step, name) for step in range(1, head.job.steps + 1))
        if other := next(filter(None, later), None):
            findings += as_changes([stages.placed(other, stages.stage_of_kind(other))], "unknown", _UNKNOWN)
    return Compared(findings, largest, base.curves)


def as_changes(findings: Sequence[Finding], side: Side, words: str, like: Finding | None = None) -> list[Finding]:
    """Findings between stacks. `like` is the fault that causes them, as it was seen within the wrong stack."""
    changes: list[Finding] = []
    for finding in findings:
        if like:
            shared = {key: getattr(like, key) for key in ("stage", "module", "location", "source", "function")}
            details = (*(row for row in like.details if row[0] == "why"), *finding.details)
            finding = dataclasses.replace(finding, details=details, parting=None if changes else like.parting, **shared)
        message = f"{finding.message}{FIXED}" if side == "base" else None
        # Kinds of their own, so that a search can tell a change between stacks from a fault within one.
        changes.append(dataclasses.replace(finding, kind=f"changed {finding.kind}", message=message or finding.message))
    return stages.blamed(changes, side, words)


def _explained(findings: list[Finding], head: Evidence, base: Evidence) -> list[Finding]:
    """Each side is held to third runs on its own stack: the textbook implementation, or else its reference."""
    difference = trainers.difference_between(head.run, base.run, findings[0].step or 1)
    is_in_numbers = not stages.stage_of_kind(findings[0]) and (difference.in_loss or difference.in_gradient)
    for check in (oracle.check, parity.check) if is_in_numbers and difference.step == 1 else (parity.check,):
        try:
            of_head, of_base = (
                next((f for f in check(side) if f.side in ("run", "both")), None) for side in (head, base)
            )
        except NotApplicable:
            continue
        third = textbook.NAME if check is oracle.check else "its own reference"
        if of_head and of_base and check is oracle.check:
            continue  # a fault that both have may not be the one by which they differ
        if of_head:
            words = f"both stacks: each differs from {third}" if of_base else f"the head: only it differs from {third}"
            return as_changes(findings, "both" if of_base else "head", words, of_head)
        is_right = check is oracle.check or not (of_base and _differs_from_reference_of(head.run, base))
        if of_base and is_right:
            return as_changes(findings, "base", f"the base: only it differs from {third}", of_base)
    sides = Named("the head", head.run, head.execute), Named("the base", base.run, base.execute)
    return as_changes(trainers.differing(findings, *sides), "unknown", _UNKNOWN)


def _differs_from_reference_of(run: FinishedRun, other: Evidence) -> bool:
    return not other.reference.outcome.completed or bool(differences(run, other.reference, bounds_for(run.job), ""))


def compare_verdicts(real: Sequence[Finding], virtual: Sequence[Finding]) -> list[Finding]:
    on_real, on_virtual = (sorted({finding.signature for finding in side}) for side in (real, virtual))
    if on_real == on_virtual:
        return []
    words = [f"fails {' and '.join(found)}" if found else "passes" for found in (on_real, on_virtual)]
    message = f"the verdicts differ: it {words[0]} on real GPUs and {words[1]} on virtual ones"
    details = tuple(("virtual", f"{finding.check}: {finding.message}") for finding in virtual)
    return [Finding("parity", message, kind="changed verdict", details=details)]
