"""What the run of a command means before any check is applied to it."""

from __future__ import annotations

import dataclasses
import os
import re
from pathlib import Path

from samestep.checks.run import FinishedRun
from samestep.engine import projects
from samestep.engine.results import CaseResult
from samestep.errors import CannotRun
from samestep.host.cache import cache_root
from samestep.launch.output import ending, own_lines
from samestep.records.events import Outcome
from samestep.records.finding import Kind
from samestep.records.job import Command
from samestep.stacks.stack import Stack

_PATH = re.compile(r"(?<![^\s'\"`=(\[,])(/[\w.@+-]+(?:/[\w.@+-]+)*)")
#: How torch and the libraries word an error that a tensor or a list of another size than expected can cause.
_ABOUT_SIZE = re.compile(r"(?i)\b(shapes?|sizes?|dimensions?|divisible|out of range|out of bounds|heads?|layers?)\b")


def require_training(run: FinishedRun, stack: Stack) -> list[str]:
    """Raise CannotRun for a command that never came to train, which is no finding. Returns notes on one that did."""
    outcome, failure, log = run.outcome, run.failure, run.folder.launcher_log
    if outcome.unsupported:
        raise CannotRun(outcome.unsupported)
    if failure and failure.is_import_error:
        command = run.job.command
        raise CannotRun(projects.why_import_failed(failure, command.words, Path(command.folder), command.env, stack))
    if failure and failure.check == "crash" and not outcome.began_training and not _shows_a_fault(outcome):
        said = own_lines(ending(log))
        what = f"{failure.message} at {failure.location}" if failure.location else "".join(said[-1:]) or failure.message
        raise CannotRun(f"the command failed before it began to train: {what}; its output is in {log}")
    notes = [f"the sandbox kept the command from {host}" for host in outcome.blocked]
    if failure:
        is_about_size = failure.check == "crash" and _ABOUT_SIZE.search(failure.message)
        if is_about_size and any(run.folder.recording.glob("models-*/*")):
            notes.append("the models were shrunk; if the script relies on their size, use --full-size")
        return notes
    if not any(recording.steps for recording in run.recordings):
        where = "" if outcome.imported_torch else ", and none of its processes imported torch"
        where += f", and the sandbox kept it from {', '.join(outcome.blocked)}" if outcome.blocked else ""
        raise CannotRun(
            f"the command ended without an optimizer step{where}; use `samestep exec` for one that does not "
            f"train. Its output is in {log}"
        )
    ranks, gpus = run.recording.world_size, {gpu for recording in run.recordings for gpu in recording.gpus}
    if len(run.recordings) != ranks:
        raise CannotRun(
            f"only {len(run.recordings)} of the command's {ranks} ranks ran a backward pass, so they cannot be compared"
        )
    used = max(len(gpus), ranks)
    return (
        [*notes, f"the command used {used} of the {run.job.layout.gpus} GPUs"] if used < run.job.layout.gpus else notes
    )


def advice_on_paths(reason: str, command: Command, *, has_mounts: bool) -> str:
    """Return advice for the path in an error's text that this machine lacks, or nothing if there is none."""
    paths = (Path(found.rstrip(".")) for found in _PATH.findall(reason))
    missing = next(
        (path for path in paths if not os.path.lexists(path) and not path.is_relative_to(cache_root())), None
    )
    if not missing:
        return ""
    if any(missing.is_relative_to(Path(command.folder, path)) for path in command.mapped):
        return (
            ""
            if has_mounts
            else ". Without namespaces, --map replaces only the paths in a command's words and variables"
        )
    named = (Path(found) for word in (*command.words, *command.env.values()) for found in _PATH.findall(word))
    path = next((each for each in named if missing.is_relative_to(each) and not os.path.lexists(each)), missing)
    return f". {path} does not exist on this machine; show the command a local copy or sample with --map {path}=LOCAL"


def _shows_a_fault(outcome: Outcome) -> bool:
    """Whether a crash before the first forward pass may come from the GPUs, and not from a wrong call or a file."""
    assert outcome.failure
    is_about_files = outcome.cause in ("outside", "denied")
    has_started = outcome.had_ranks or outcome.took_batch
    if outcome.failure.kind == Kind.RANK_DIED:  # a fatal signal leaves a line, unlike the exit of an argument parser
        return has_started or bool(outcome.failure.location)
    return has_started and not is_about_files


def as_observed(result: CaseResult, run: FinishedRun) -> CaseResult:
    """The result of an unaltered command, which has only what the supervisor saw."""
    outcome, checks = run.outcome, result.case.settings.checks
    not_checked = {"parity": "an unaltered command's numbers are not recorded"}
    if not outcome.imported_torch:
        not_checked |= dict.fromkeys(checks, "no process of the command imported torch")
    elif result.devices == "cuda" and not outcome.used_gpu and not outcome.findings:
        not_checked["placement"] = "no process of the command used a GPU"
    return dataclasses.replace(
        result,
        findings=outcome.findings,
        changed=outcome.changed,
        checked=[name for name in checks if name not in not_checked],
        not_checked=not_checked,
        exit_status=outcome.exit_status,
        crash=outcome.failure if outcome.exit_status else None,
        interpreters=outcome.interpreters,
    )
