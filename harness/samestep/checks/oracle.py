"""`oracle`: the first step against a textbook implementation. It catches what is equally wrong in every mode."""

from __future__ import annotations

from dataclasses import replace

from samestep.checks.compare import ranks, textbook
from samestep.checks.compare.differences import differences, start_difference
from samestep.checks.compare.numbers import numbers_of
from samestep.checks.compare.replays import Replays
from samestep.checks.compare.tolerances import tolerances_for
from samestep.checks.explain import inspecting, stages
from samestep.checks.run import Evidence, NotApplicable
from samestep.records.finding import Finding


def check(evidence: Evidence) -> list[Finding]:
    return [replace(finding, check="oracle") for finding in _findings(evidence)]


def _findings(evidence: Evidence) -> list[Finding]:
    run = evidence.run
    if why := run.intent.why_no_textbook:
        raise NotApplicable(why)
    if fault := ranks.first_fault(run):
        return [inspecting.own_fault(evidence, fault, run.job)]
    expected, replays = textbook.first_step(evidence), Replays(evidence, in_fp32=False)
    if run.intent.reference != "full_batch":  # a mean of means differs from the full mean
        if not (whole := replays.full_batch(run)):
            raise NotApplicable(f"one batch of all rows did not work: {replays.obstacles[-1]}")
        run = whole.run
    own, tolerances = numbers_of(run)[0], tolerances_for(run.recording)
    due, rounding = textbook.numbers_like(expected, own), run.recording.start_rounding
    findings = start_difference(own.trained_weights, due.weights, rounding, textbook.NAME)
    if not (findings := findings or differences([own], [due], tolerances, textbook.NAME, losses=True)):
        return []
    sides = ("this run", [run.job]), (textbook.NAME, [expected.job])
    placed = inspecting.between(
        evidence, findings, *sides, inspecting.difference_in(findings, [own], [due], tolerances)
    )
    return stages.blamed(placed, "run", "this run: the textbook uses no trainer")
