"""`oracle`: the first step against a textbook implementation. It catches what is equally wrong in every mode."""

from __future__ import annotations

import dataclasses

from samestep.checks import textbook
from samestep.checks.bounds import bounds_for
from samestep.checks.differences import beyond_bounds, different_start, not_training
from samestep.checks.explain import stages, trainers
from samestep.checks.explain.trainers import Named
from samestep.checks.gaps import step_gaps
from samestep.checks.run import Evidence
from samestep.records.finding import Finding


def check(evidence: Evidence) -> list[Finding]:
    return [dataclasses.replace(finding, check="oracle") for finding in _findings(evidence)]


def _findings(evidence: Evidence) -> list[Finding]:
    run, job = evidence.run, evidence.run.job
    textbook.require_known_loss(run)
    if run.traces[0].reference != "full_batch":
        run = evidence.run_of(job.in_one_process())  # a mean of means differs from the full mean
    if run.failure:
        return [run.failure]
    if fault := next(not_training(run), None):
        return trainers.own_faults([fault], run, evidence.execute)
    expected = textbook.first_step(evidence, run)
    if expected.failure:
        return [dataclasses.replace(expected.failure, message=f"in {textbook.NAME}: {expected.failure.message}")]
    if start := different_start(run, expected, textbook.NAME):
        findings = [start]
    else:
        arguments = (name for name in job.trainer_args if name.startswith(textbook.OPTIMIZER_ARGUMENTS))
        has_own_optimizer = job.deepspeed_optimization or any(arguments)
        gaps = (g for g in step_gaps(run, expected, 1, bounds_for(job)) if not (has_own_optimizer and g.parameter))
        findings = beyond_bounds(gaps, f"in {textbook.NAME}", job)
    if not findings:
        return []
    sides = Named("this run", run, evidence.execute), Named(textbook.NAME, expected, evidence.execute)
    return stages.blamed(trainers.differing(findings, *sides), "run", "this run: the textbook uses no trainer")
