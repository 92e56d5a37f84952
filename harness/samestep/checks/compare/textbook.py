"""The run of the textbook implementation, which is independent of every trainer."""

from __future__ import annotations

from dataclasses import replace

from samestep.checks.compare.dealing import replicas_of
from samestep.checks.compare.numbers import StepNumbers, numbers_of
from samestep.checks.run import Evidence, FinishedRun, NotApplicable
from samestep.records.job import Job
from samestep.records.layout import Layout
from samestep.records.timeline import Rehearsal

NAME = "the textbook implementation"


def first_step(evidence: Evidence) -> FinishedRun:
    """Return the run of one step on the rows that the run under test began with."""
    run = evidence.run
    if why := run.intent.why_no_textbook:
        raise NotApplicable(why)
    if run.recording.steps[0].router_loss:
        raise NotApplicable("it does not follow a router's loss")
    rows = sorted(row for ranks in replicas_of(run) for row in run.recordings[ranks[0]].steps[0].tokens)
    job = Job(
        run.job.workload, Layout(run.job.layout.devices), 1, rehearsal=Rehearsal(False, is_short=True, cuts=False)
    )
    textbook = evidence.run_of(
        job.with_workload(task="textbook", task_input={"rows": rows}, precision="fp32", attention="auto")
    )
    if textbook.failure:
        raise NotApplicable(f"{NAME} failed: {textbook.failure.message}; see {textbook.folder.path}")
    return textbook


def numbers_like(textbook: FinishedRun, own: StepNumbers) -> StepNumbers:
    """Return the textbook's step under the names that the run has for its model, and clipped as the run says."""
    step, model = numbers_of(textbook)[0], min(own.applied, default="").partition(":")[0]
    weights, gradient = (
        {f"{model}:{name.partition(':')[2]}": tensor for name, tensor in tensors.items()}
        for tensors in (step.weights, step.gradient)
    )
    step = replace(step, weights=weights, gradient=gradient)
    return replace(step, applied=step.clipped_to(own.ranks[0].clip_norm, own))
