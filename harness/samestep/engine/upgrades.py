"""What a comparison of stacks says besides the numbers: memory, traffic and defaults."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from samestep.checks.basis import Against
from samestep.checks.defaults import ConfigChanges
from samestep.checks.measuring import Execute
from samestep.checks.run import Evidence, FinishedRun
from samestep.checks.usage import ComparedUsage, compare_usage
from samestep.engine.jobs import job_for
from samestep.engine.results import CaseResult, not_checked_note
from samestep.engine.target import Target
from samestep.errors import CannotRun
from samestep.records.usage import Defaults
from samestep.scenario.case import Case
from samestep.scenario.load import make_case
from samestep.scenario.vocabulary import COMMAND_CHECKS, DEFAULT_CHECKS, USAGE_CHECKS


def usage_checks(case: Case) -> list[str]:
    """Return the checks of usage that a comparison applies to a case: all of them, unless it chooses its checks."""
    settings = case.settings
    is_default = tuple(name for name in settings.checks if name != "fit") == (
        COMMAND_CHECKS if settings.command else DEFAULT_CHECKS
    )
    chosen = case.compares if case.compares is not None else USAGE_CHECKS if is_default else settings.checks
    return [name for name in USAGE_CHECKS if name in chosen]


def with_usage_and_defaults(
    result: CaseResult, evidence: Evidence, head: Target, base: Target, executing_on: Callable[[Target], Execute]
) -> CaseResult:
    """Return the result with what the upgrade from `base` to `head` does to its usage and to its config classes."""
    case = result.case
    if base.stack.python == head.stack.python:
        return result
    # Only virtual devices count bytes exactly, so a case on real GPUs is measured on them too.
    on_head, on_base = (executing_on(Target(side.stack, "virtual", [])) for side in (head, base))
    if names := usage_checks(case):
        evidence.tell(f"measuring the {' and '.join(names)} of {case.id} on both stacks")
        compared = compare_usage(names, evidence, on_head, on_base)
        if not (compared.checked or case.compares_numbers or result.findings):
            raise CannotRun(not_checked_note(names[0], compared.not_checked[names[0]]))
        result = _with_usage(result, compared, evidence.run)
    return result if case.compares is not None else _with_defaults(result, evidence.run, on_head, on_base)


def _with_usage(result: CaseResult, compared: ComparedUsage, run: FinishedRun) -> CaseResult:
    settled = {*compared.checked, *compared.not_checked}
    outdated = {not_checked_note(name, why) for name, why in result.not_checked.items() if name in settled}
    # As for the other checks, it is no news that a crash cut them short or that one process sends nothing.
    told = {} if run.failure or compared.checked else compared.not_checked
    notes = [
        *(note for note in result.notes if note not in outdated),
        *(not_checked_note(name, why) for name, why in told.items()),
        *(saving if result.case.settings.command else f"in {result.case.id}, {saving}" for saving in compared.savings),
        *compared.caveats,
    ]
    return replace(
        result.also_held_to(compared.checked, Against.BASE_STACK),
        findings=[*result.findings, *compared.findings],
        notes=notes,
        checked=[*(name for name in result.checked if name not in settled), *compared.checked],
        not_checked={name: why for name, why in result.not_checked.items() if name not in settled}
        | compared.not_checked,
        measured_usage=compared.measured,
    )


def _with_defaults(result: CaseResult, run: FinishedRun, on_head: Execute, on_base: Execute) -> CaseResult:
    try:
        # A head that crashes before its first step, perhaps for an argument that is gone, has named no classes.
        has_crashed = run.failure is not None and run.failure.check == "crash"
        classes = _config_classes(run) or (_config_classes(on_base(run.job)) if has_crashed else [])
        sides = [_defaults(execute, classes) if classes else {} for execute in (on_base, on_head)]
    except CannotRun as error:
        return replace(result, notes=[*result.notes, f"the defaults of the config classes were not compared: {error}"])
    changes = ConfigChanges.between(*sides)
    return replace(result, config_changes=changes, notes=[*result.notes, *changes.notes])


def _config_classes(run: FinishedRun) -> list[str]:
    return sorted({name for rank in run.recordings for name in rank.usage.config_classes})


def _defaults(execute: Execute, classes: list[str]) -> Defaults:
    """Ask a stack for its defaults, in a process of its own, because making a config can set up devices."""
    job = job_for(make_case({"trainer": "causal_lm"}, Path()), "virtual")
    run = execute(job.with_workload(task="defaults", task_input={"classes": classes}))
    if not run.outcome.completed:
        raise CannotRun(run.failure.message if run.failure else str(run.outcome.unsupported))
    return run.recording.defaults
