"""The same command on two stacks, or on two kinds of device, from the same weights and rows."""

from __future__ import annotations

from collections.abc import Callable

from samestep.checks.bounds import command_bounds
from samestep.checks.commands.comparison import Comparison
from samestep.checks.commands.gaps import first_difference, largest_gap
from samestep.checks.commands.ranks import in_words, same_rates
from samestep.checks.commands.replays import Replays, why_not_same_weights
from samestep.checks.commands.steps import numbers_of, recording_of, steps_stored
from samestep.checks.comparison import Compared, as_changes
from samestep.checks.explain import commands as explaining
from samestep.checks.explain import stages
from samestep.checks.run import Evidence, FinishedRun, NothingToCompare
from samestep.records.finding import Finding, Side
from samestep.records.job import Job


def compare(evidence: Evidence, on_base: Callable[[Job], FinishedRun], name: str) -> Compared:
    run = evidence.run
    if not run.outcome.completed and not run.outcome.has_compared_steps:
        return Compared()  # its own findings say why
    recording = recording_of(run)
    replays = Replays(evidence, in_fp32=recording.uses_16_bits)
    if (head := replays.subject()) is None:
        replays = Replays(evidence, in_fp32=False)
        head = replays.subject()
    if head is None:
        return Compared(obstacle=f"it could not be run again: {replays.obstacles[-1]}")
    steps, obstacle = numbers_of(head), None
    # A seeded script reads the same rows by itself, and then the base's own preparation of them is compared too.
    jobs = [replays.same_ranks(own_data=True), replays.same_ranks(collates=True), replays.same_ranks()]
    for job in jobs if recording.passes else jobs[::2]:
        base = on_base(job)
        if not base.outcome.completed or steps_stored(base) != len(steps):
            problem = base.failure.message if base.failure else base.outcome.unsupported or "it takes other steps"
            if obstacle is None:
                return Compared(obstacle=problem)
            continue
        expected = numbers_of(base)
        is_narrow = recording_of(head).uses_16_bits or recording_of(base).uses_16_bits
        if problem := why_not_same_weights(expected, steps, is_rounded=is_narrow) or "":
            return Compared(obstacle=problem)
        finding = first_difference(steps, expected, command_bounds(uses_16_bits=is_narrow), name, losses=True)
        if (
            finding
            and job is not jobs[-1]
            and [[f.rows for f in s.facts] for s in steps] != [[f.rows for f in s.facts] for s in expected]
        ):
            obstacle = "it could not be given the same rows; seed the script, or take its rows from a DataLoader"
            continue
        for own, other in zip(steps, expected, strict=True):
            rates = own.facts[0].learning_rates, other.facts[0].learning_rates
            if not finding and not same_rates(*rates):
                message = f"the learning rate is {in_words(rates[0])}, against {in_words(rates[1])} in {name}"
                finding = Finding("parity", message, kind="learning rate", step=own.number)
        loss_gap = max(abs(own.loss - other.loss) for own, other in zip(steps, expected, strict=True))
        findings = _explained(finding, evidence, replays, head, base, on_base) if finding else []
        return Compared(findings, {"loss": loss_gap, "gradient": largest_gap(steps, expected)}, base.curves)
    return Compared(obstacle=obstacle)


def _explained(
    finding: Finding,
    evidence: Evidence,
    replays: Replays,
    head: FinishedRun,
    base: FinishedRun,
    on_base: Callable[[Job], FinishedRun],
) -> list[Finding]:
    """The third run is the base's own reference: one process, on the same weights and rows."""
    if fault := next((own for own in evidence.findings if own.check == "parity"), None):
        return as_changes([finding], "head", "the head: it differs from its own reference too", fault)

    there = Evidence(evidence.run, on_base, evidence.settings, notify=evidence.notify)
    bounds = command_bounds(uses_16_bits=recording_of(head).uses_16_bits or recording_of(base).uses_16_bits)
    third = Replays(there, in_fp32=replays.in_fp32).full_batch(head) if evidence.compared else None
    steps = {"the head": numbers_of(head), "the base": numbers_of(base)}
    inspected = {
        "the head": explaining.inspect_jobs(evidence, "the head", [replays.same_ranks()]),
        "the base": explaining.inspect_jobs(there, "the base", [base.job]),
    }
    side: Side = "unknown"
    wrong, right, words = "the head", "the base", "unknown: the numbers changed in one process too"
    if third and finding.kind != "learning rate" and not first_difference(steps["the head"], third.steps, bounds, ""):
        side, wrong, right, words = "base", right, wrong, "the base: in one process, it gives the head's numbers"
    elif third and finding.kind != "learning rate" and _has_own_fault(there, replays, base):
        side, wrong, right, words = "base", right, wrong, "the base: it differs from its own reference"
    difference = explaining.difference_in(finding, steps[wrong], steps[right], bounds)
    return as_changes(stages.between([finding], inspected[wrong], inspected[right], difference), side, words)


def _has_own_fault(there: Evidence, replays: Replays, base: FinishedRun) -> bool:
    try:
        return bool(Comparison(there, Replays(there, in_fp32=replays.in_fp32), base).findings())
    except NothingToCompare:
        return False
