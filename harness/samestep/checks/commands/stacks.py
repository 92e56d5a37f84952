"""The same command on two stacks, or on two kinds of device, from the same weights and rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from samestep.checks.bounds import command_bounds
from samestep.checks.commands.gaps import first_difference, largest_gap
from samestep.checks.commands.ranks import in_words, same_rates
from samestep.checks.commands.replays import Replays, why_not_same_weights
from samestep.checks.commands.steps import numbers_of, recording_of, steps_taken
from samestep.checks.comparison import Compared
from samestep.checks.run import Evidence, FinishedRun
from samestep.records.finding import Finding
from samestep.records.job import Job


def compare(evidence: Evidence, on_base: Callable[[Job], FinishedRun], name: str) -> Compared:
    run = evidence.run
    if not run.outcome.completed:
        return Compared()  # its own findings say why
    recording = recording_of(run)
    replays = Replays(evidence, in_fp32=recording.uses_16_bits)
    head = replays.plain_pass() if recording.uses_16_bits or recording.uses_dropout else run
    if head is None:
        replays = Replays(evidence, in_fp32=False)
        head = replays.plain_pass() if recording.uses_dropout else run
    if head is None:
        return Compared(obstacle=f"it could not be run without dropout: {replays.obstacles[-1]}")
    steps, obstacle = numbers_of(head), None
    # A seeded script reads the same rows by itself, and then the base's own preparation of them is compared too.
    jobs = [replays.same_ranks(own_data=True), replays.same_ranks(collates=True), replays.same_ranks()]
    for job in jobs if recording.passes else jobs[:1]:
        base = on_base(job)
        if not base.outcome.completed or steps_taken(base) != len(steps):
            problem = base.failure.message if base.failure else base.outcome.unsupported or "it takes other steps"
            if obstacle is None:
                return Compared(obstacle=problem)
            continue
        expected = numbers_of(base)
        is_narrow = recording_of(head).uses_16_bits or recording_of(base).uses_16_bits
        if problem := why_not_same_weights(expected, steps, is_rounded=is_narrow) or "":
            return Compared(obstacle=problem)
        finding = first_difference(steps, expected, command_bounds(uses_16_bits=is_narrow), name)
        if (
            finding
            and job is not jobs[-1]
            and [[f.inputs for f in s.facts] for s in steps] != [[f.inputs for f in s.facts] for s in expected]
        ):
            obstacle = "it could not be given the same rows; seed the script, or take its rows from a DataLoader"
            continue
        for own, other in zip(steps, expected, strict=True):
            rates = own.facts[0].learning_rates, other.facts[0].learning_rates
            if not finding and not same_rates(*rates):
                message = f"the learning rate is {in_words(rates[0])}, against {in_words(rates[1])} in {name}"
                finding = Finding("parity", message, kind="learning rate", step=own.number)
        loss_gap = max(abs(own.loss - other.loss) for own, other in zip(steps, expected, strict=True))
        findings = [dataclasses.replace(finding, kind=f"changed {finding.kind}")] if finding else []
        return Compared(findings, {"loss": loss_gap, "gradient": largest_gap(steps, expected)}, base.curves)
    return Compared(obstacle=obstacle)
