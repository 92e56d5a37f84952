"""A case, from its settings to its result."""

from __future__ import annotations

import dataclasses
import shutil
import threading
import time
import uuid
from types import TracebackType

from samestep.checks.registry import run_checks
from samestep.checks.run import Evidence, FinishedRun
from samestep.engine.jobs import job_for, optional_libraries, reference_job, required_libraries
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
from samestep.results import CaseResult
from samestep.scenario.case import Case
from samestep.scenario.expectations import judge
from samestep.scenario.settings import Settings
from samestep.stacks.build import Notify
from samestep.stacks.provider import StackChoice, StackProvider
from samestep.stacks.stack import Stack


@dataclasses.dataclass(frozen=True)
class Venue:
    """Where a case runs."""

    stack: Stack
    devices: str
    notes: list[str]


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

    def run(self, case: Case, stack: StackChoice | None = None) -> CaseResult:
        """`stack` takes the place of the session's choice."""
        started = time.monotonic()
        result = CaseResult(case, "skipped", reason=case.settings.why_impossible())
        if result.reason is None:
            try:
                venue = self.venue(case.settings, stack or self.options.stack)
                result = dataclasses.replace(
                    result, devices=venue.devices, versions=venue.stack.versions, notes=venue.notes
                )
                result = self._check(case, venue, result)
            except CannotRun as error:
                result = dataclasses.replace(result, status="error", reason=str(error))
            except OSError as error:
                result = dataclasses.replace(result, status="error", reason=f"cannot run on this machine: {error}")
        return dataclasses.replace(result, seconds=time.monotonic() - started)

    def venue(self, settings: Settings, choice: StackChoice) -> Venue:
        wanted, available = self.options.devices, 0 if self.options.devices == "virtual" else len(real_gpus())
        if wanted == "cuda" and available < settings.gpus:
            raise CannotRun(
                f"--devices cuda: the case needs {settings.gpus} GPU(s), and this machine offers {available}"
            )
        stack, note = self.stacks.for_trainer(
            settings.trainer,
            choice.over(settings.stack.packages, settings.stack.as_of),
            optional_libraries(settings, self.options.launcher),
            cuda=available >= settings.gpus,
        )
        if missing := [n for n in required_libraries(settings, self.options.launcher) if n not in stack.packages]:
            raise CannotRun(f"{stack.description} lacks {', '.join(missing)}")
        if wanted == "cuda" and not stack.has_cuda_torch:
            raise CannotRun(f"--devices cuda: the torch of {stack.description} was built without CUDA")
        devices = "cuda" if available >= settings.gpus and stack.has_cuda_torch else "virtual"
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

    def _check(self, case: Case, venue: Venue, result: CaseResult) -> CaseResult:
        settings = case.settings
        run = self.execute(venue.stack, job_for(settings, venue.devices), settings.timeout)
        if run.unsupported:
            return dataclasses.replace(result, reason=run.unsupported)
        reference = None
        if run.completed and "parity" in settings.checks:
            job = reference_job(run.job, run.traces[0].reference)
            reference = run if job == run.job else self.execute(venue.stack, job, settings.timeout)
        findings = run_checks(settings.checks, Evidence(settings.mode, run, reference))
        status, reason = judge(findings, case.expectations, venue.stack.packages)
        blamed = reference if reference and reference.ending else run
        return dataclasses.replace(
            result,
            status=status,
            reason=reason,
            findings=findings,
            curves=run.curves,
            reference_curves=reference.curves if reference else None,
            logs=blamed.folder.path,
            cached=run.cached,
        )
