"""A case, from its settings to its result."""

from __future__ import annotations

import dataclasses
import functools
import time
import uuid
from types import TracebackType

from samestep.checks.comparison import compare, compare_verdicts, why_incomparable
from samestep.checks.registry import run_checks
from samestep.checks.run import Evidence, FinishedRun
from samestep.engine.expectations import judge
from samestep.engine.options import Options
from samestep.engine.results import CaseResult, Comparison
from samestep.engine.store import RunStore, prune_runs
from samestep.engine.venue import Venue, choose_venue, why_not_on_real_gpus
from samestep.errors import CannotRun
from samestep.host.cache import explain
from samestep.launch.execution import Executor
from samestep.launch.gpus import real_gpus
from samestep.records.job import Job
from samestep.scenario.case import Case
from samestep.scenario.settings import Settings
from samestep.stacks.build import Notify
from samestep.stacks.provider import StackChoice, StackProvider
from samestep.stacks.stack import Stack, package_changes


class _Misconfigured(CannotRun):
    """The stack refuses the case's own settings."""


class _Skip(Exception):
    """Nothing about the case can be checked."""


class Engine:
    """Safe to call from several threads. Engines that share a `session` name share their runs."""

    def __init__(self, options: Options, notify: Notify = lambda _: None, session: str | None = None) -> None:
        self.options = options
        self.stacks = StackProvider(notify)
        self._executor = Executor(options.launcher, notify)
        self._store = RunStore(session or uuid.uuid4().hex, use_stored=options.use_stored)

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.close()

    def close(self) -> None:
        """Ends every process. Cases that other threads are running raise `Interrupted`."""
        self._executor.close()
        try:
            prune_runs()
        except CannotRun:
            return  # the cases have reported it

    def run(self, case: Case, stack: StackChoice | None = None, base: StackChoice | None = None) -> CaseResult:
        """`stack` takes the place of the session's choice. The case's numbers are also compared with `base`'s."""
        started, choice = time.monotonic(), stack or self.options.stack
        result = CaseResult(case, "skipped")
        try:
            self._skip_if_impossible(case.settings)
            venue = self.venue(case.settings, choice)
            result = venue.described_in(result)
            result, run = self._check(result, venue)
            if self.options.devices == "both":
                result = self._compare_devices(result, run, venue)
            elif base_venue := self._base_venue(case, choice, base):
                result = self._compare_stacks(result, run, base_venue, is_asked_for=base is not None)
            status, reason = judge(result.findings, case.expectations, venue.stack.packages)
            result = dataclasses.replace(result, status=status, reason=reason)
        except _Skip as skip:
            result = dataclasses.replace(result, reason=str(skip))
        except CannotRun as error:
            is_misconfigured = isinstance(error, _Misconfigured)
            result = dataclasses.replace(result, status="error", reason=str(error), is_misconfigured=is_misconfigured)
        except OSError as error:
            result = dataclasses.replace(result, status="error", reason=f"cannot run on this machine: {explain(error)}")
        return dataclasses.replace(result, seconds=time.monotonic() - started)

    def venue(self, settings: Settings, choice: StackChoice) -> Venue:
        devices = "cuda" if self.options.devices == "both" else self.options.devices
        return choose_venue(settings, choice, self.stacks, devices, self.options.launcher)

    def execute(self, stack: Stack, job: Job, timeout: float) -> FinishedRun:
        launch = functools.partial(self._executor.run, stack, job, timeout)
        run = self._store.get(stack, job, self.options.launcher, launch)
        if run.misconfigured:
            raise _Misconfigured(run.misconfigured)
        return run

    def _skip_if_impossible(self, settings: Settings) -> None:
        reason = settings.why_impossible()
        if not reason and self.options.devices == "both" and real_gpus():
            reason = why_not_on_real_gpus(settings, len(real_gpus()))
        if reason:
            raise _Skip(reason)

    def _check(self, result: CaseResult, venue: Venue) -> tuple[CaseResult, FinishedRun]:
        settings = result.case.settings
        execute = functools.partial(self.execute, venue.stack, timeout=settings.timeout)
        run = execute(venue.job(settings))
        if run.unsupported:
            raise _Skip(run.unsupported)
        evidence = Evidence(settings.mode, run, execute, settings.resume_at)
        findings, unchecked = run_checks(settings.checks, evidence)
        if unchecked and len(unchecked) == len(set(settings.checks)):
            raise _Skip("; ".join(unchecked))
        reference: FinishedRun | None = vars(evidence).get("reference")  # if a check asked for it
        checked = dataclasses.replace(
            result,
            findings=findings,
            notes=[*result.notes, *unchecked, *([] if settings.checks else ["with no checks, a case only has to end"])],
            curves=run.curves,
            reference_curves=reference.curves if reference and reference is not run else None,
            modules=[trace.modules for trace in run.traces],
            logs=run.folder.path,
            cached=run.cached,
        )
        return checked, run

    def _base_venue(self, case: Case, choice: StackChoice, base: StackChoice | None) -> Venue | None:
        if base:
            return self.venue(case.settings, base)
        return self.venue(case.settings.model_copy(update={"stack": case.baseline}), choice) if case.baseline else None

    def _compare_stacks(self, result: CaseResult, run: FinishedRun, venue: Venue, *, is_asked_for: bool) -> CaseResult:
        """Where the comparison `is_asked_for`, a case cannot pass without it."""
        settings = result.case.settings
        base = self.execute(venue.stack, venue.job(settings), settings.timeout)
        obstacle = why_incomparable(base)
        changes = package_changes(venue.stack.packages, result.packages)
        remarks = [f"{result.case.id} has no numbers on the base stack to compare with: {obstacle}"] if obstacle else []
        remarks += ["both sides ran on the same stack"] if base.folder == run.folder else []
        if remarks and is_asked_for and not result.findings:
            raise (CannotRun if obstacle and not base.unsupported else _Skip)(remarks[0])
        findings, gaps = ([], {}) if obstacle else compare(run, base)
        return dataclasses.replace(
            result,
            findings=[*findings, *result.findings],
            notes=[*result.notes, *(f"on the base stack, {note}" for note in venue.notes), *remarks],
            comparison=Comparison(changes, gaps, base.curves),
        )

    def _compare_devices(self, result: CaseResult, run: FinishedRun, venue: Venue) -> CaseResult:
        virtual, base = self._check(result, Venue(venue.stack, "virtual", []))
        findings, gaps = ([], {}) if why_incomparable(base) else compare(run, base, "the run on virtual devices")
        return dataclasses.replace(
            result,
            findings=[*compare_verdicts(result.findings, virtual.findings), *findings, *result.findings],
            notes=[*result.notes, "compared with the same case on virtual devices"],
            comparison=Comparison({}, gaps, base.curves),
        )
