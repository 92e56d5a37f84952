"""The same job on two stacks, or on two kinds of device, from the same weights and rows."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from samestep.checks.compare import ranks, textbook
from samestep.checks.compare.comparison import Comparison
from samestep.checks.compare.differences import Steps, differences, largest_gap, update_difference
from samestep.checks.compare.numbers import numbers_of, steps_stored
from samestep.checks.compare.replays import Replays, other_parameter, why_not_same_weights
from samestep.checks.compare.tensors import total_norm
from samestep.checks.compare.tolerances import Tolerances, tolerances_for
from samestep.checks.explain import inspecting, stages
from samestep.checks.run import Curves, Evidence, FinishedRun, NotApplicable
from samestep.records.finding import Finding, Kind, Side
from samestep.records.job import Job

FIXED = "; the base was wrong, and this release fixes it"
_UNKNOWN = "unknown: no third run tells the two apart, so the change may be meant"


@dataclass(frozen=True)
class Compared:
    """The result of holding a run against the same on a base."""

    findings: list[Finding] = field(default_factory=list)
    #: The largest gap in each quantity: absolute for the loss, and otherwise relative.
    gaps: dict[str, float] = field(default_factory=dict)
    base_curves: Curves = field(default_factory=Curves)
    #: Why the base has no numbers, and whether that is because it cannot run such a case at all.
    obstacle: str | None = None
    is_unsupported: bool = False


def compare(evidence: Evidence, on_base: Callable[[Job], FinishedRun], name: str) -> Compared:
    run = evidence.run
    if not (run.outcome.completed or run.outcome.has_compared_steps) or not steps_stored(run):
        return Compared()  # its own findings say why
    replays = Replays(evidence, in_fp32=run.recording.uses_16_bits)
    if (head := replays.subject()) is None:
        replays = Replays(evidence, in_fp32=False)
        head = replays.subject()
    if head is None:
        return Compared(obstacle=f"it could not be run again: {replays.obstacles[-1]}")
    steps, obstacle = numbers_of(head), None
    there = Evidence(run, on_base, evidence.settings, notify=evidence.notify)
    # A seeded script reads the same rows by itself, and then the base's own preparation of them is compared too.
    jobs = [replays.same_ranks(own_data=True), replays.same_ranks(collates=True), replays.same_ranks()]
    for job in jobs if run.recording.passes else jobs[::2]:
        base = on_base(job)
        if not base.outcome.completed or steps_stored(base) != len(steps):
            problem = base.failure.message if base.failure else base.outcome.unsupported or "it takes other steps"
            if obstacle is None:
                return Compared(obstacle=problem, is_unsupported=bool(base.outcome.unsupported))
            continue
        expected, tolerances = numbers_of(base), tolerances_for(head.recording, base.recording)
        if parameter := other_parameter(expected, steps):
            message = f"{parameter} is trained in another shape or not at all in {name}"
            finding = Finding("parity", message, kind=Kind.TRAINED_PARAMETERS, stage="weights")
            return Compared(as_changes([finding], "unknown", _UNKNOWN), base_curves=base.curves)
        is_narrow = head.recording.uses_16_bits or base.recording.uses_16_bits
        if problem := why_not_same_weights(expected, steps, is_rounded=is_narrow) or "":
            return Compared(obstacle=problem)
        findings = differences(steps, expected, tolerances, name, losses=True)
        if findings and job is not jobs[-1] and _rows(steps) != _rows(expected):
            obstacle = "it could not be given the same rows; seed the script, or take its rows from a DataLoader"
            continue
        findings = (
            findings or _other_rate(steps, expected, name) or update_difference(steps, expected, tolerances, name)
        )
        findings = _explained(findings, evidence, there, replays, head, base) if findings else _drift(there, head, base)
        return Compared(findings, _largest_gaps(steps, expected), base.curves)
    return Compared(obstacle=obstacle)


def as_changes(findings: Sequence[Finding], side: Side, words: str, like: Finding | None = None) -> list[Finding]:
    """Return findings between stacks. `like` is the fault that causes them, as it was seen within the wrong stack."""
    changes: list[Finding] = []
    for finding in findings:
        if like:
            shared = {key: getattr(like, key) for key in ("stage", "module", "location", "source", "function")}
            details = (*(row for row in like.details if row[0] == "why"), *finding.details)
            finding = replace(finding, details=details, parting=None if changes else like.parting, **shared)
        message = f"{finding.message}{FIXED}" if side == "base" else finding.message
        changes.append(replace(finding, kind=Kind.CHANGED + finding.kind, message=message))
    return stages.blamed(changes, side, words)


def compare_verdicts(real: Sequence[Finding], virtual: Sequence[Finding]) -> list[Finding]:
    on_real, on_virtual = (sorted({finding.signature for finding in side}) for side in (real, virtual))
    if on_real == on_virtual:
        return []
    words = [f"fails {' and '.join(found)}" if found else "passes" for found in (on_real, on_virtual)]
    message = f"the verdicts differ: it {words[0]} on real GPUs and {words[1]} on virtual ones"
    details = tuple(("virtual", f"{finding.check}: {finding.message}") for finding in virtual)
    return [Finding("parity", message, kind=f"{Kind.CHANGED}verdict", details=details)]


def _rows(steps: Steps) -> list[list[list[int]]]:
    return [[rank.rows for rank in step.ranks] for step in steps]


def _largest_gaps(steps: Steps, expected: Steps) -> dict[str, float]:
    pairs = list(zip(steps, expected, strict=True))
    norms = [(total_norm(own.gradient), total_norm(other.gradient)) for own, other in pairs]
    return {
        Kind.LOSS: max(abs(own.loss - other.loss) for own, other in pairs),
        Kind.GRADIENT_NORM: max(abs(own - other) / (max(own, other) or 1.0) for own, other in norms),
        Kind.GRADIENT: largest_gap(steps, expected),
        Kind.UPDATE: largest_gap(steps, expected, "update"),
    }


def _other_rate(steps: Steps, expected: Steps, name: str) -> list[Finding]:
    for own, other in zip(steps, expected, strict=True):
        rate, due = own.ranks[0].learning_rates, other.ranks[0].learning_rates
        if not ranks.same_rates(rate, due):
            message = f"the learning rate is {ranks.in_words(rate)}, against {ranks.in_words(due)} in {name}"
            return [Finding("parity", message, kind=Kind.LEARNING_RATE, step=own.number)]
    return []


def _drift(there: Evidence, head: FinishedRun, base: FinishedRun) -> list[Finding]:
    """Ranks that never reduce their gradients still have the right one on average."""
    own, other = ranks.first_fault(head), ranks.first_fault(base)
    if own and not other:
        return as_changes([stages.placed(own, stages.stage_of_kind(own))], "head", "the head: only its ranks disagree")
    if other and not own:
        like = inspecting.own_fault(there, other, base.job)
        return as_changes([other], "base", "the base: only its ranks disagree", like)
    return []


def _explained(
    findings: list[Finding], evidence: Evidence, there: Evidence, replays: Replays, head: FinishedRun, base: FinishedRun
) -> list[Finding]:
    """Third runs tell the wrong side: the textbook implementation, or else each side's own reference."""
    if fault := next((own for own in evidence.findings if own.check == "parity"), None):
        return as_changes(findings, "head", "the head: it differs from its own reference too", fault)
    steps = {"head": numbers_of(head), "base": numbers_of(base)}
    tolerances = tolerances_for(head.recording, base.recording)
    side: Side = "unknown"
    words = _UNKNOWN
    if findings[0].kind in (Kind.LOSS, Kind.GRADIENT, Kind.GRADIENT_NORM):
        by_textbook = _by_textbook(evidence, steps, tolerances) if findings[0].step == 1 else None
        side, words = by_textbook or _by_reference(evidence, there, replays, head, base)
    inspected = {
        "head": inspecting.inspect(evidence, "the head", [replays.repeating(head)]),
        "base": inspecting.inspect(there, "the base", [base.job]),
    }
    wrong, right = ("base", "head") if side == "base" else ("head", "base")
    difference = inspecting.difference_in(findings, steps[wrong], steps[right], tolerances)
    return as_changes(stages.between(findings, inspected[wrong], inspected[right], difference), side, words)


def _by_textbook(evidence: Evidence, steps: Mapping[str, Steps], tolerances: Tolerances) -> tuple[Side, str] | None:
    """A fault that both sides have may not be the one by which they differ."""
    with contextlib.suppress(NotApplicable):
        due = textbook.numbers_like(textbook.first_step(evidence), steps["head"][0])
        sides: tuple[Side, ...] = "head", "base"
        wrong = [side for side in sides if differences(steps[side][:1], [due], tolerances, "", losses=True)]
        if len(wrong) == 1:
            return wrong[0], f"the {wrong[0]}: only it differs from {textbook.NAME}"
    return None


def _by_reference(
    evidence: Evidence, there: Evidence, replays: Replays, head: FinishedRun, base: FinishedRun
) -> tuple[Side, str]:
    on_base, tolerances = Replays(there, in_fp32=replays.in_fp32), tolerances_for(head.recording, base.recording)
    with contextlib.suppress(NotApplicable):
        plainest = on_base.declared if on_base.declared_kind else on_base.full_batch
        if not evidence.compared or not (third := plainest(base)):
            return "unknown", _UNKNOWN
        if not differences(numbers_of(head), third.steps, tolerances, "", losses=True):
            return "base", "the base: in one process, it gives the head's numbers"
        if Comparison(there, on_base, base).findings():
            return "base", "the base: it differs from its own reference"
    return "unknown", "unknown: the numbers changed in one process too, so the change may be meant"
