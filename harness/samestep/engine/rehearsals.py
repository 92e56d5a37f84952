"""What the rest of a run means, after the steps that are compared."""

from __future__ import annotations

import re
import typing
from collections.abc import Callable
from dataclasses import replace

from samestep.checks.files import races
from samestep.checks.run import Evidence, FinishedRun
from samestep.progress import Notify, Progress
from samestep.records.finding import Finding
from samestep.records.job import Job
from samestep.records.timeline import Milestone

#: The errors of a script that counts on all its rows.
_ABOUT_COUNTS = re.compile(
    r"(?i)StopIteration|^(Assertion|Index|Key|Value|ZeroDivision)Error|\b(shapes?|sizes?|lengths?|out of range)\b"
)
#: The errors that only another process can cause.
_CLASHES = re.compile(r"FileExistsError|Directory not empty")


def rehearse(job: Job, execute: Callable[[Job], FinishedRun], notify: Notify) -> FinishedRun:
    """Make the first run of a case. It is made again where an assumption about it has turned out to be wrong."""
    if job.rehearsal.is_short or not job.is_observed:
        run = execute(job)
        is_unseen = run.outcome.completed and any(
            each.trained_unannounced and not each.steps for each in run.recordings
        )
        return execute(job.with_workload(announces_training=False)) if is_unseen else run
    run = _settled(execute(job))
    crash = run.failure if run.failure and run.failure.check == "crash" else None
    is_suspect = _may_be_about_counts(crash) if crash else not any(recording.steps for recording in run.recordings)
    if not is_suspect or run.outcome.unsupported or not any(entry.kind == "cut" for entry in run.timeline.entries):
        return run
    notify(Progress("running", "running the command again, with all its rows"))
    run = _settled(execute(replace(job, rehearsal=replace(job.rehearsal, cuts=False))))
    if crash and run.outcome.completed and run.outcome.exit_status is None:
        obstacle = (
            f"with rows left out it crashed with {crash.message} at {crash.location}, and with all of them it did not "
            "get that far in time; give it a small data set"
        )
        return replace(run, outcome=replace(run.outcome, obstacle=obstacle))
    return run


def _may_be_about_counts(crash: Finding) -> bool:
    is_own_check = (crash.location or "").startswith("/") and re.search(r"\b(raise|assert)\b", crash.source or "")
    return bool(is_own_check or _ABOUT_COUNTS.search(crash.message))


def _settled(run: FinishedRun) -> FinishedRun:
    """What follows the training may need a file, a package or a program that only the cluster has."""
    outcome, failure = run.outcome, run.failure
    obstacle = outcome.unsupported
    if failure and failure.check == "crash" and not _CLASHES.search(failure.message) and not any(races(run.timeline)):
        is_outside = outcome.cause in ("outside", "denied") or failure.error_type == "SystemExit"
        where = f" at {failure.location}" if failure.location else ""
        if is_outside or failure.is_import_error:
            obstacle = f"{failure.message}{where}; see {run.folder.launcher_log}"
    if not outcome.has_compared_steps or not obstacle:
        return run
    if "checkpoint" in obstacle:
        obstacle += f"; the shrunk run ended at step {run.timeline.last_step}"
    findings = [finding for finding in outcome.findings if finding.check == "placement"]
    return replace(run, outcome=replace(outcome, failure=None, unsupported=None, findings=findings, obstacle=obstacle))


def reached(evidence: Evidence) -> list[Milestone]:
    run = evidence.run
    others = {"step": any(recording.steps for recording in run.recordings), "resume": evidence.has_resumed}
    others["exit"] = run.outcome.exit_status == 0 and run.outcome.completed and not run.outcome.obstacle
    return [each for each in typing.get_args(Milestone) if others.get(each, each in run.timeline.reached)]


def why_not_to_the_end(run: FinishedRun) -> list[str]:
    """The note on a run that was stopped when its time was up."""
    outcome = run.outcome
    if not run.job.rehearsal.goes_on or outcome.exit_status is not None or run.failure or outcome.obstacle:
        return []
    steps = run.timeline.last_step
    settings = next((entry.text for entry in run.timeline.entries if entry.kind == "stopped" and entry.text), None)
    advice = f"lower {settings}" if settings else "give it fewer steps or epochs"
    return [f"the run was stopped after {steps} steps, to keep the check short; to rehearse the rest, {advice}"]
