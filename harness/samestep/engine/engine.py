"""A case, from its settings to its result."""

from __future__ import annotations

import dataclasses
import shutil
import threading
import time
import uuid
from types import TracebackType

from samestep.checks.comparison import compare, why_incomparable
from samestep.checks.registry import run_checks
from samestep.checks.run import Evidence, FinishedRun
from samestep.engine.jobs import job_for, optional_libraries, required_libraries
from samestep.engine.options import Options
from samestep.engine.store import RunStore, prune_runs
from samestep.errors import CannotRun
from samestep.launch.configs import write_configs
from samestep.launch.gpus import real_gpus
from samestep.launch.launcher import Launcher
from samestep.launch.real import RealLauncher
from samestep.launch.supervisor import Supervisor
from samestep.launch.warm import WarmLauncher
from samestep.records import codec
from samestep.records.finding import Finding
from samestep.records.job import Job, RunFolder
from samestep.results import CaseResult, Comparison
from samestep.scenario.case import Case
from samestep.scenario.expectations import judge
from samestep.scenario.settings import Settings
from samestep.stacks.build import Notify
from samestep.stacks.provider import StackChoice, StackProvider
from samestep.stacks.stack import Stack, package_changes


@dataclasses.dataclass(frozen=True)
class Venue:
    """Where a case runs."""

    stack: Stack
    devices: str
    notes: list[str]

    def described_in(self, result: CaseResult) -> CaseResult:
        return dataclasses.replace(
            result, devices=self.devices, versions=self.stack.versions, packages=self.stack.packages, notes=self.notes
        )


class Engine:
    """Safe to call from several threads. Engines that share a `session` name share their runs."""

    def __init__(self, options: Options, notify: Notify = lambda _: None, session: str | None = None) -> None:
        self.options = options
        self.stacks = StackProvider(notify)
        self._launcher: Launcher = (
            WarmLauncher(notify) if options.launcher == "warm" else RealLauncher(options.launcher)
        )
        self._store = RunStore(session or uuid.uuid4().hex, use_stored=options.use_stored)
        self._stopping = threading.Event()

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.close()

    def close(self) -> None:
        """Ends every process. Cases that other threads are running raise `Interrupted`."""
        self._stopping.set()
        self._launcher.close()
        try:
            prune_runs()
        except CannotRun:
            return  # the cases have reported it

    def run(self, case: Case, stack: StackChoice | None = None, base: StackChoice | None = None) -> CaseResult:
        """`stack` takes the place of the session's choice. The case's numbers are also compared with `base`'s."""
        started = time.monotonic()
        result = CaseResult(case, "skipped", reason=case.settings.why_impossible())
        if result.reason is None:
            try:
                choice = stack or self.options.stack
                venue = self.venue(case.settings, choice)
                result = venue.described_in(result)
                result = self._check(case, venue, self._base_venue(case, choice, base), result)
            except CannotRun as error:
                result = dataclasses.replace(result, status="error", reason=str(error))
            except OSError as error:
                result = dataclasses.replace(result, status="error", reason=f"cannot run on this machine: {error}")
        return dataclasses.replace(result, seconds=time.monotonic() - started)

    def venue(self, settings: Settings, choice: StackChoice) -> Venue:
        wanted, available = self.options.devices, 0 if self.options.devices == "virtual" else len(real_gpus())
        gpus = settings.first_gpu + settings.gpus
        if wanted == "cuda" and available < gpus:
            raise CannotRun(f"--devices cuda: the case needs {gpus} GPU(s), and this machine offers {available}")
        stack, note = self.stacks.for_trainer(
            settings.trainer,
            choice.over(settings.stack.packages, settings.stack.as_of),
            optional_libraries(settings, self.options.launcher),
            cuda=available >= gpus,
        )
        if missing := [n for n in required_libraries(settings, self.options.launcher) if n not in stack.packages]:
            raise CannotRun(f"{stack.description} lacks {', '.join(missing)}")
        if wanted == "cuda" and not stack.has_cuda_torch:
            raise CannotRun(f"--devices cuda: the torch of {stack.description} was built without CUDA")
        devices = "cuda" if available >= gpus and stack.has_cuda_torch else "virtual"
        return Venue(stack, devices, [note] if note else [])

    def execute(self, stack: Stack, job: Job, timeout: float) -> FinishedRun:
        def launch(folder: RunFolder) -> tuple[Finding | None, float]:
            folder.scratch.mkdir(parents=True)
            codec.write(folder.job, job)
            write_configs(job, folder)
            started = self._launcher.start(stack, job, folder)
            ending = Supervisor(folder, job.ranks, started, self._stopping).watch(timeout)
            shutil.rmtree(folder.scratch, ignore_errors=True)
            return ending, started.born

        run = self._store.get(stack, job, self.options.launcher, launch)
        if run.misconfigured:
            raise CannotRun(run.misconfigured)
        return run

    def _check(self, case: Case, venue: Venue, base: Venue | None, result: CaseResult) -> CaseResult:
        settings = case.settings
        run = self.execute(venue.stack, job_for(settings, venue.devices), settings.timeout)
        if run.unsupported:
            return dataclasses.replace(result, reason=run.unsupported)
        evidence = Evidence(
            settings.mode, run, lambda job: self.execute(venue.stack, job, settings.timeout), settings.resume_at
        )
        findings, notes = run_checks(settings.checks, evidence)
        reference: FinishedRun | None = vars(evidence).get("reference")  # if a check asked for it
        result = dataclasses.replace(
            result,
            findings=findings,
            notes=[*result.notes, *notes],
            curves=run.curves,
            reference_curves=reference.curves if reference else None,
            logs=run.folder.path,
            cached=run.cached,
        )
        if base:
            result = self._compare(result, run, base)
        status, reason = judge(result.findings, case.expectations, venue.stack.packages)
        return dataclasses.replace(result, status=status, reason=reason)

    def _base_venue(self, case: Case, choice: StackChoice, base: StackChoice | None) -> Venue | None:
        if base:
            return self.venue(case.settings, base)
        return self.venue(case.settings.model_copy(update={"stack": case.baseline}), choice) if case.baseline else None

    def _compare(self, result: CaseResult, run: FinishedRun, venue: Venue) -> CaseResult:
        settings = result.case.settings
        base = self.execute(venue.stack, job_for(settings, venue.devices), settings.timeout)
        obstacle = why_incomparable(base)
        findings, gaps = ([], {}) if obstacle else compare(run, base)
        changes = package_changes(venue.stack.packages, result.packages)
        notes = [f"on the base stack, {note}" for note in venue.notes]
        notes += [f"{result.case.id} has no numbers on the base stack to compare with: {obstacle}"] if obstacle else []
        notes += [] if changes else ["the base stack has the same packages as the one under test"]
        return dataclasses.replace(
            result,
            findings=[*findings, *result.findings],
            notes=[*result.notes, *notes],
            comparison=Comparison(changes, gaps, base.curves),
        )
