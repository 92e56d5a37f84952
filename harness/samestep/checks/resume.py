"""`resume`: a run that is resumed from a checkpoint equals the uninterrupted one, in its batches and its weights."""

from __future__ import annotations

import dataclasses

from samestep.checks.bounds import bounds_for
from samestep.checks.commands import resuming
from samestep.checks.differences import differences, not_training
from samestep.checks.explain import stages, trainers
from samestep.checks.explain.difference import Inspected
from samestep.checks.explain.trainers import Named
from samestep.checks.run import Evidence
from samestep.records.finding import Finding

#: With these lengths, the default `resume_at` of 3 is inside the second epoch, and the run goes on into the third.
STEPS_PER_EPOCH = 2
STEPS_AFTER = 2

check_command = resuming.check


def check(evidence: Evidence) -> list[Finding]:
    step, job = evidence.settings.resume_at, evidence.run.job
    job = job.with_settings(steps=step + STEPS_AFTER, steps_per_epoch=job.steps_per_epoch or STEPS_PER_EPOCH)
    job = job.with_settings(epochs=None)  # the same rows, for as many steps as it takes
    whole = evidence.run_of(dataclasses.replace(job, task="checkpoint", task_input={"step": step}))
    if fault := whole.failure or next(not_training(whole), None):
        return [_as_resume_finding(fault, f"in a run that saves a checkpoint after step {step}", 0)]
    source = {"step": step, "folder": str(whole.folder.output)}
    resumed = evidence.run_of(dataclasses.replace(job, task="resume", task_input=source))
    resumed = dataclasses.replace(resumed, job=job.with_settings(steps=STEPS_AFTER))
    if resumed.failure:
        findings = [resumed.failure]
    elif faults := list(not_training(resumed)):
        findings = [stages.within_one_run(fault, Inspected("")) for fault in faults]
    elif findings := differences(resumed, rest := whole.after(step), bounds_for(job), "the uninterrupted run"):
        findings = trainers.differing(findings, Named("the resumed run", resumed, None), Named("", rest, None))
    findings = stages.blamed(findings, "run", "the resumed run: the uninterrupted one read no checkpoint")
    return [_as_resume_finding(finding, f"after resuming from step {step}", step) for finding in findings]


def _as_resume_finding(finding: Finding, when: str, steps_before: int) -> Finding:
    step = None if finding.step is None else finding.step + steps_before
    return dataclasses.replace(finding, check="resume", message=f"{when}: {finding.message}", step=step)
