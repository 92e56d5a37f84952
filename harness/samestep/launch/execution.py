"""One job, from its files to the end of its ranks."""

from __future__ import annotations

import re
import shutil
import threading

from samestep.errors import CannotRun
from samestep.launch.configs import write_configs
from samestep.launch.launcher import Launcher
from samestep.launch.leases import lease_for
from samestep.launch.real import RealLauncher
from samestep.launch.supervisor import Interrupted, Supervisor
from samestep.launch.warm import WarmLauncher
from samestep.records import codec
from samestep.records.finding import Finding
from samestep.records.job import Job, RunFolder
from samestep.stacks.build import Notify
from samestep.stacks.stack import Stack

_PORT_TAKEN = re.compile(r"EADDRINUSE|address already in use", re.IGNORECASE)
_PORT_ATTEMPTS = 3
#: Errors that are the machine's fault, and no finding about the libraries.
_MACHINE_FAULT = re.compile(
    r"No space left on device|Disk quota exceeded|Read-only file system|torch finds no GPU"
    r"|CUDA-capable device\(s\) is/are busy"
)
#: With less, a rank may have died for want of room even to say so.
_LEAST_FREE_BYTES = 1 << 20


class Executor:
    def __init__(self, launcher: str, notify: Notify) -> None:
        self._launcher: Launcher = WarmLauncher(notify) if launcher == "warm" else RealLauncher(launcher)
        self._across_nodes = RealLauncher("torchrun")
        self._stopping = threading.Event()

    def close(self) -> None:
        """Ends every process. Jobs that other threads are running raise `Interrupted`."""
        self._stopping.set()
        self._launcher.close()

    def run(self, stack: Stack, job: Job, timeout: float, folder: RunFolder) -> tuple[Finding | None, float]:
        """What ended the run early, and when its code began to be imported."""
        attempts = 0
        while True:
            attempts += 1
            try:
                return self._attempt(stack, job, timeout, folder)
            except CannotRun as error:
                if self._stopping.is_set():
                    raise Interrupted from None  # it was we who ended the launcher
                # The real launchers bind their port some seconds after it was chosen.
                if attempts == _PORT_ATTEMPTS or not _PORT_TAKEN.search(str(error)):
                    raise
                shutil.rmtree(folder.path)

    def _attempt(self, stack: Stack, job: Job, timeout: float, folder: RunFolder) -> tuple[Finding | None, float]:
        launcher = self._launcher if job.nodes == 1 else self._across_nodes
        with lease_for(job, self._stopping) as gpus:
            folder.scratch.mkdir(parents=True)
            codec.write(folder.job, job)
            write_configs(job, folder)
            launch = launcher.start(stack, job, folder, gpus)
            ending = Supervisor(folder, job.ranks, launch, self._stopping).watch(timeout)
        if ending and shutil.disk_usage(folder.path).free < _LEAST_FREE_BYTES:
            raise CannotRun(f"the disk of {folder.path.parent} is full; `samestep cache prune` frees some of it")
        if (
            ending
            and ending.check == "crash"
            and (_MACHINE_FAULT.search(ending.message) or _PORT_TAKEN.search(ending.message))
        ):
            raise CannotRun(f"cannot run on this machine: {ending.message}")
        shutil.rmtree(folder.scratch, ignore_errors=True)
        return ending, launch.born
