"""Running one job, from writing its files to the end of its processes."""

from __future__ import annotations

import shutil
import sys
import threading

from samestep.credentials import hide, hide_in_files, remove_if_secret
from samestep.errors import CannotRun
from samestep.launch.command import CommandLauncher
from samestep.launch.configs import write_configs
from samestep.launch.launcher import Launcher
from samestep.launch.leases import lease_for
from samestep.launch.real import RealLauncher
from samestep.launch.supervisor import Interrupted, PortTaken, Supervisor
from samestep.launch.warm import WarmLauncher
from samestep.progress import Notify
from samestep.records import codec
from samestep.records.events import Outcome
from samestep.records.job import Command, Job, RunFolder
from samestep.stacks.stack import Stack

_PORT_ATTEMPTS = 3
#: With less free space, a rank may have died for want of room even to say so.
_LEAST_FREE_BYTES = 1 << 20


class Executor:
    """Runs jobs for one session, from any number of threads, and keeps its fork servers between them."""

    def __init__(self, launcher: str, notify: Notify) -> None:
        self._notify = notify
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
                return codec.loads(Outcome, hide(codec.dumps(self._attempt(stack, job, timeout, folder))))
            except CannotRun as error:
                if self._stopping.is_set():
                    raise Interrupted from None  # it was we who ended the launcher
                # The real launchers bind their port some seconds after it was chosen.
                if attempts == _PORT_ATTEMPTS or not isinstance(error, PortTaken):
                    raise
                shutil.rmtree(folder.path)
            finally:
                hide_in_files(file for kind in ("log", "json", "jsonl") for file in folder.path.glob(f"*.{kind}"))
                remove_if_secret(folder.output.rglob("training_args.bin"))  # no check or resumed run reads it

    def _attempt(self, stack: Stack, job: Job, timeout: float, folder: RunFolder) -> Outcome:
        with lease_for(job, self._stopping) as gpus:
            folder.scratch.mkdir(parents=True)
            codec.write(folder.job, job)
            if isinstance(job.workload, Command):
                hide_in_files([folder.job])  # its processes get their words and variables from the launcher
                launcher: Launcher = CommandLauncher()
            else:
                write_configs(job, folder)
                launcher = self._launcher if job.layout.nodes == 1 else RealLauncher("torchrun")
            launch = launcher.start(stack, job, folder, gpus)
            outcome = Supervisor(job, folder, launch, self._stopping, self._notify).watch(timeout)
        if outcome.failure and shutil.disk_usage(folder.path).free < _LEAST_FREE_BYTES:
            raise CannotRun(f"the disk of {folder.path.parent} is full; `samestep cache prune` frees some of it")
        shutil.rmtree(folder.scratch, ignore_errors=True)
        return outcome
