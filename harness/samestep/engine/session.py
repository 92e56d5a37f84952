"""The session, which takes cases of any workload from their settings to their results."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from samestep.checks.basis import Against
from samestep.checks.compare import stacks
from samestep.checks.compare.stacks import Compared
from samestep.checks.registry import bases_of, phases, run_checks
from samestep.checks.run import Evidence, FinishedRun, NothingToCompare
from samestep.checks.usage import Usage
from samestep.engine import commands, projects, rehearsals
from samestep.engine.conclusions import needed_checks, why_inconclusive
from samestep.engine.expectations import judge
from samestep.engine.jobs import job_for
from samestep.engine.options import Options
from samestep.engine.results import CaseResult, Comparison, not_checked_note
from samestep.engine.store import RunStore
from samestep.engine.stretches import stretches_of
from samestep.engine.target import Target, choose_target, require_usable, why_not_on_real_gpus
from samestep.engine.upgrades import with_usage_and_defaults
from samestep.errors import CannotRun, Misconfigured
from samestep.host import janitor
from samestep.host.cache import explain
from samestep.launch.capacity import cases_at_once
from samestep.launch.configs import config_changes
from samestep.launch.execution import Executor
from samestep.launch.gpus import real_gpus
from samestep.launch.output import ending
from samestep.progress import Notify, Progress, ignore
from samestep.records.job import Command, Job
from samestep.scenario.case import Case
from samestep.scenario.load import make_case
from samestep.scenario.vocabulary import COMMAND_CHECKS, DEFAULT_CHECKS
from samestep.stacks.installer import NoBuildHere
from samestep.stacks.provider import StackChoice, StackProvider
from samestep.stacks.stack import Stack, package_changes


class _Skip(Exception):
    """Nothing about the case can be checked."""


class Session:
    """Runs cases and returns their results. It prints nothing and never exits.

    From its first case until it is closed, a session keeps its stacks, its fork servers and the runs that it has made,
    so that later cases share them. Any number of threads may call it. Sessions of the same `name` share their runs.
    """

    def __init__(self, options: Options | None = None, notify: Notify = ignore, name: str | None = None) -> None:
        self.options = options or Options()
        self.notify = notify
        self.stacks = StackProvider(notify)
        self._executor = Executor(self.options.launcher, notify, is_confined=not self.options.unconfined)
        self._store = RunStore(name or uuid.uuid4().hex, use_stored=self.options.use_stored)

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End every process. Cases that other threads are running raise `Interrupted`."""
        self._executor.close()

    def run(self, **settings: Any) -> CaseResult:
        """Run the case that a scenario's settings describe. Relative paths start at the working directory."""
        return self.run_case(make_case(settings, Path.cwd()))

    def run_cases(
        self,
        cases: Sequence[Case],
        stack: StackChoice | None = None,
        base: StackChoice | None = None,
        *,
        jobs: int | None = None,
        on_start: Callable[[Case], None] = lambda _: None,
        on_result: Callable[[int, CaseResult], None] = lambda *_: None,
    ) -> list[CaseResult]:
        """Run `jobs` cases at a time, by default as many as fit. `on_result` gets each result with its case's index."""

        def run(index: int) -> CaseResult:
            on_start(cases[index])
            on_result(index, result := self.run_case(cases[index], stack, base))
            return result

        threads = min(len(cases), jobs or cases_at_once(self.options.devices))
        if threads <= 1:  # in the caller's thread, Ctrl-C also stops the build of a stack
            return [run(index) for index in range(len(cases))]
        with ThreadPoolExecutor(threads) as pool:
            try:
                futures = [pool.submit(run, index) for index in range(len(cases))]
                for future in as_completed(futures):
                    future.result()
            except BaseException:
                pool.shutdown(wait=False, cancel_futures=True)
                self.close()
                raise
        return [future.result() for future in futures]

    def run_case(self, case: Case, stack: StackChoice | None = None, base: StackChoice | None = None) -> CaseResult:
        """Run one case, on `stack` instead of the session's own. With a `base`, their numbers are compared too."""
        started, choice = time.monotonic(), stack or self.options.stack
        result, cleanup = CaseResult(case, status="skipped"), contextlib.ExitStack()
        if case.file is None:
            self._store.forget_functions()
        try:
            self._skip_if_impossible(case)
            target = self.target(case, choice)
            base_target = None if self.options.devices == "both" else self._base_target(case, choice, base)
            result = target.described_in(result)
            evidence = self._run(case, target, cleanup)
            run = evidence.run
            result = dataclasses.replace(result, logs=run.folder.path, cached=run.cached, sandbox=run.outcome.sandbox)
            if case.settings.command:
                result = dataclasses.replace(result, output=ending(run.log))
            result = self._check(result, target, evidence)
            if (base_target or self.options.devices == "both") and not run.job.rehearsal.is_short:
                self.notify(Progress("phase", "comparison"))
            if self.options.devices == "both":
                virtual = Target(target.stack, "virtual", [])
                on_virtual = self._check(result, virtual, self._run(case, virtual, cleanup))
                verdicts = stacks.compare_verdicts(result.findings, on_virtual.findings)
                found = self._compare(case, evidence, virtual, "the run on virtual devices", cleanup)
                notes = ["compared with the same case on virtual devices"]
                comparison = Comparison({}, found.gaps, found.base_curves)
                result = result.compared([*verdicts, *found.findings], notes, comparison, Against.VIRTUAL_DEVICES)
            elif base_target:
                executing_on = functools.partial(self._executing_on, case=case, cleanup=cleanup)
                result = with_usage_and_defaults(result, evidence, target, base_target, executing_on)
            if base_target and case.compares_numbers:
                found = self._compare(case, evidence, base_target, "the base stack", cleanup)
                result = _with_base(result, found, target, base_target, is_asked_for=base is not None)
            status, reason = judge(result.findings, case.expectations, target.stack.packages)
            if (
                status != "failed"
                and (lack := why_inconclusive(result))
                and (not run.failure or run.outcome.has_compared_steps or run.job.is_hollow)
            ):
                status, reason = "inconclusive", lack
            result = dataclasses.replace(result, status=status, reason=reason)
        except (_Skip, NoBuildHere) as skip:
            result = dataclasses.replace(result, reason=str(skip))
        except CannotRun as error:
            misconfigured = isinstance(error, Misconfigured)
            result = dataclasses.replace(result, status="error", reason=str(error), misconfigured=misconfigured)
        except OSError as error:
            result = dataclasses.replace(result, status="error", reason=f"cannot run on this machine: {explain(error)}")
        finally:
            cleanup.close()
        if result.status in ("error", "inconclusive") and result.reason and case.settings.command:
            command, has_mounts = job_for(case, "virtual").command, result.sandbox == "namespaces" or not result.logs
            advice = commands.advice_on_paths(result.reason, command, has_mounts=has_mounts)
            result = dataclasses.replace(result, reason=result.reason + advice)
        if result.status in ("skipped", "error") and not result.checked:
            result = dataclasses.replace(
                result, not_checked=dict.fromkeys(case.settings.checks, "the case did not run")
            )
        return dataclasses.replace(result, seconds=time.monotonic() - started)

    def target(self, case: Case, choice: StackChoice) -> Target:
        """The stack and the devices that a case runs on. The stack is built if it is missing."""
        devices = "cuda" if self.options.devices == "both" else self.options.devices
        return choose_target(case, choice, self.stacks, devices, self.options.launcher)

    def execute(self, stack: Stack, job: Job, timeout: float) -> FinishedRun:
        """The run of one job, made now or taken from the store. No check is applied to it."""
        launch = functools.partial(self._executor.run, stack, job, timeout)
        run = self._store.get(stack, job, self.options.launcher, launch)
        if run.outcome.misconfigured:
            raise Misconfigured(run.outcome.misconfigured)
        return run

    def _skip_if_impossible(self, case: Case) -> None:
        reason = case.settings.why_impossible()
        if not reason and self.options.devices == "both" and real_gpus():
            reason = why_not_on_real_gpus(case, len(real_gpus()))
        if reason:
            raise _Skip(reason)

    def _run(self, case: Case, target: Target, cleanup: contextlib.ExitStack) -> Evidence:
        settings, execute, job = case.settings, self._executing_on(target, case, cleanup), target.job(case)
        if job.is_observed and not job.rehearsal.is_short:
            self.notify(Progress("phase", "rehearsal", phases(settings.checks)))
            self.notify(
                Progress("running", f"running {case.id} on {settings.gpus} GPU{'s' if settings.gpus > 1 else ''}")
            )
        return Evidence(rehearsals.rehearse(job, execute, self.notify), execute, settings, self.notify)

    def _check(self, result: CaseResult, target: Target, evidence: Evidence) -> CaseResult:
        case, settings, run = result.case, result.case.settings, evidence.run
        if case.unaltered:
            return commands.as_observed(result, run)
        if settings.command:
            evidence.notes += commands.require_training(run, target.stack) + rehearsals.why_not_to_the_end(run)
        elif run.outcome.unsupported:
            raise _Skip(run.outcome.unsupported)
        elif not any(expectation.check == "crash" for expectation in case.expectations):
            require_usable(target.stack, run.failure)
        verdicts = run_checks(settings.checks, evidence)
        refused = {name: why for name, why in verdicts.not_checked.items() if not isinstance(why, NothingToCompare)}
        needed = needed_checks(settings, refused)
        if refused and len(refused) == len(set(settings.checks)) and not needed and not verdicts.findings:
            raise _Skip("; ".join(not_checked_note(name, str(why)) for name, why in refused.items()))
        # A default check that has nothing to compare, as in one process, is no news.
        told = (
            refused
            if settings.checks in (DEFAULT_CHECKS, COMMAND_CHECKS, (*COMMAND_CHECKS, "fit")) or run.failure
            else verdicts.not_checked
        )
        notes = [not_checked_note(name, str(why)) for name, why in told.items() if name not in needed]
        notes += dict.fromkeys(evidence.notes)
        if run.outcome.obstacle and settings.names_its_checks:
            notes.append(f"the run could not be rehearsed to its end: {run.outcome.obstacle}")
        if (config := settings.user_config) and config.left_out:
            notes.append(f"these keys of {Path(settings.parallelism).name} were left out: {', '.join(config.left_out)}")
        if run.failure and run.failure.error_type == ModuleNotFoundError.__name__:
            notes.append(projects.MISSING_PACKAGE_ADVICE)
        subject, reference = evidence.compared or (run, None)
        reached = rehearsals.reached(evidence)
        return dataclasses.replace(
            result,
            findings=verdicts.findings,
            checked=verdicts.checked,
            needed=needed,
            compared_with=bases_of(verdicts.checked, evidence),
            reached=[*reached],
            timeline=stretches_of(run, verdicts.findings, has_exited="exit" in reached) if settings.command else [],
            remarks=list(dict.fromkeys(evidence.remarks)),
            obstacle=run.outcome.obstacle,
            not_checked={name: str(why) for name, why in verdicts.not_checked.items()},
            changed=list(dict.fromkeys([*config_changes(run.job.layout), *run.outcome.changed, *evidence.changed])),
            notes=[*result.notes, *notes, *([] if settings.checks else ["with no checks, a case only has to end"])],
            curves=None if subject.job.is_hollow else subject.curves,  # hollow tensors have no values
            reference_curves=reference.curves if reference and reference is not subject else None,
            modules=[recording.modules for recording in run.recordings],
            usage=Usage.of(run),
            fit=evidence.fit,
        )

    def _executing_on(self, target: Target, case: Case, cleanup: contextlib.ExitStack) -> Callable[[Job], FinishedRun]:
        """A function that runs any job of the case on `target`. A command's runs are kept only until the case ends."""
        made: dict[str, FinishedRun] = {}

        def execute(job: Job) -> FinishedRun:
            # A job may have been made for the other side of a comparison. Only virtual devices have hollow tensors.
            if job.layout.devices != target.devices and not job.is_hollow:
                job = dataclasses.replace(
                    job, layout=dataclasses.replace(job.layout, devices=target.devices, shares_gpu=target.shares_gpu)
                )
            if repr(job) not in made:
                run = made[repr(job)] = self.execute(target.stack, job, case.settings.timeout)
                if isinstance(job.workload, Command):
                    cleanup.callback(janitor.remove, run.folder.recording)
                    for tensors in run.folder.path.glob("*.safetensors") if job.replay else ():
                        tensors.unlink()  # they have been read, and nobody is shown this run
            return made[repr(job)]

        return execute

    def _base_target(self, case: Case, choice: StackChoice, base: StackChoice | None) -> Target | None:
        if base or not case.baseline:
            return self.target(case, base) if base else None
        return self.target(
            dataclasses.replace(case, settings=case.settings.model_copy(update={"stack": case.baseline})), choice
        )

    def _compare(
        self, case: Case, evidence: Evidence, base: Target, name: str, cleanup: contextlib.ExitStack
    ) -> Compared:
        evidence.tell(f"replaying {case.id} on {name}")
        return stacks.compare(evidence, self._executing_on(base, case, cleanup), name)


def _with_base(result: CaseResult, compared: Compared, head: Target, base: Target, *, is_asked_for: bool) -> CaseResult:
    """The result with its comparison of stacks. Where that `is_asked_for`, a case cannot pass without it."""
    obstacle = compared.obstacle
    remarks = [f"{result.case.id} has no numbers on the base stack to compare with: {obstacle}"] if obstacle else []
    remarks += (
        ["both sides ran on the same stack"]
        if (base.stack.python, base.devices) == (head.stack.python, head.devices)
        else []
    )
    if remarks and is_asked_for and not result.findings:
        raise (CannotRun if obstacle and not compared.is_unsupported else _Skip)(remarks[0])
    notes = [*(f"on the base stack, {note}" for note in base.notes), *remarks]
    changes = package_changes(base.stack.packages, result.packages)
    comparison = Comparison(changes, compared.gaps, compared.base_curves)
    return result.compared(compared.findings, notes, comparison, Against.BASE_STACK)
