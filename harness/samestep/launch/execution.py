"""Running one job, from writing its files to the end of its processes."""

from __future__ import annotations

import contextlib
import shutil
import sys
import threading
from dataclasses import replace

from samestep.credentials import hide, hide_in_files, hide_within, remove_if_secret
from samestep.errors import CannotRun
from samestep.host import janitor
from samestep.launch.command import CommandLauncher
from samestep.launch.configs import write_configs
from samestep.launch.confined import ConfinedLauncher
from samestep.launch.launcher import Launcher
from samestep.launch.leases import lease_for
from samestep.launch.real import RealLauncher
from samestep.launch.supervisor import Interrupted, PortTaken, Supervisor
from samestep.launch.warm import WarmLauncher
from samestep.progress import Notify, Progress
from samestep.records import codec
from samestep.records.events import Outcome
from samestep.records.job import Command, Job, RunFolder
from samestep.stacks.stack import Stack

_PORT_ATTEMPTS = 3
#: With less free space, a rank may have died for want of room even to say so.
_LEAST_FREE_BYTES = 1 << 20


class Executor:
    """Runs jobs for one session, from any number of threads, and keeps its fork servers between them."""

    def __init__(self, launcher: str, notify: Notify, *, is_confined: bool = True) -> None:
        self._notify = notify
        self._is_confined = is_confined
        self._warm = WarmLauncher(notify)
        if launcher == "warm" and sys.platform != "linux":
            launcher = "torchrun"  # the system libraries of macOS, which torch loads, do not survive a fork
        self._launcher: Launcher = self._warm if launcher == "warm" else RealLauncher(launcher)
        self._stopping = threading.Event()

    def close(self) -> None:
        """End every process. Jobs that other threads are running raise `Interrupted`."""
        self._stopping.set()
        self._warm.close()

    def run(self, stack: Stack, job: Job, timeout: float, folder: RunFolder) -> Outcome:
        attempts = 0
        while True:
            attempts += 1
            try:
                return hide_within(self._attempt(stack, job, timeout, folder))
            except CannotRun as error:
                if self._stopping.is_set():
                    raise Interrupted from None  # it was we who ended the launcher
                # The real launchers bind their port some seconds after it was chosen.
                if attempts == _PORT_ATTEMPTS or not isinstance(error, PortTaken):
                    raise
                janitor.remove(folder.path)
            finally:
                janitor.remove(folder.scratch)
                if not isinstance(job.workload, Command):
                    _hide_what_ranks_needed(job, folder)

    def _attempt(self, stack: Stack, job: Job, timeout: float, folder: RunFolder) -> Outcome:
        with lease_for(job, self._stopping) as gpus:
            folder.path.mkdir(mode=0o700)
            folder.scratch.mkdir()
            if isinstance(job.workload, Command):
                janitor.watch(folder.scratch)
                # Its processes get their words and their variables from the launcher.
                masked = {name: hide_within(getattr(job.workload, name)) for name in ("words", "env")}
                codec.write(folder.job, replace(job, workload=replace(job.workload, **masked)))
                launcher: Launcher = ConfinedLauncher(self._is_confined) if job.is_observed else CommandLauncher()
            else:
                codec.write(folder.job, job)
                write_configs(job.training, folder)
                folder.recording.mkdir()
                launcher = self._launcher if job.layout.nodes == 1 else RealLauncher("torchrun")
            launch = launcher.start(stack, job, folder, gpus)
            if isinstance(job.workload, Command) and job.is_observed and not (job.source or job.is_measuring):
                # Secrets can be masked only once all of them are known, so the log cannot be followed.
                self._notify(Progress("running", f"once it ends, its output is in {folder.launcher_log}"))
            outcome = Supervisor(job, folder, launch, self._stopping, self._notify).watch(timeout)
        if outcome.failure and shutil.disk_usage(folder.path).free < _LEAST_FREE_BYTES:
            raise CannotRun(f"the disk of {folder.path.parent} is full; `samestep cache prune` frees some of it")
        return outcome


def _hide_what_ranks_needed(job: Job, folder: RunFolder) -> None:
    """A script's ranks read their settings from the run's folder, and write their own logs."""
    with contextlib.suppress(OSError):  # the folder is being removed, or the disk is full
        codec.write(folder.job, hide_within(job))
    hide_in_files(folder.path.glob("*.log"), hide)
    hide_in_files(folder.path.glob("*.json"))
    remove_if_secret(folder.path.rglob("training_args.bin"))  # no check or resumed run reads it
