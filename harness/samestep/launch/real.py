"""The launchers that users run: accelerate, torchrun and deepspeed."""

from __future__ import annotations

import os
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from samestep.errors import CannotRun
from samestep.host.process import KeptProcess
from samestep.launch.environment import worker_environment
from samestep.launch.launcher import Launch, run_environment
from samestep.records.job import Job, RunFolder
from samestep.stacks.stack import Stack

_RANK = "samestep.worker.rank"
_HOST = "127.0.0.1"


def _accelerate(job: Job, folder: RunFolder, port: int, node: int) -> list[str]:
    options = [f"--config_file={folder.accelerate_config}", f"--main_process_ip={_HOST}", f"--main_process_port={port}"]
    return ["accelerate.commands.launch", *options, "--module", _RANK, str(folder.path), "--configured"]


def _torchrun(job: Job, folder: RunFolder, port: int, node: int) -> list[str]:
    ranks = [
        f"--nnodes={job.layout.nodes}",
        f"--node-rank={node}",
        f"--nproc-per-node={job.layout.world_size // job.layout.nodes}",
    ]
    rendezvous = [f"--master-addr={_HOST}", f"--master-port={port}"]
    return ["torch.distributed.run", *ranks, *rendezvous, "--module", _RANK, str(folder.path)]


def _deepspeed(job: Job, folder: RunFolder, port: int, node: int) -> list[str]:
    # deepspeed starts a rank per visible GPU. An empty host file keeps it away from a cluster's other machines.
    options = [f"--master_addr={_HOST}", f"--master_port={port}", f"--hostfile={os.devnull}"]
    return ["deepspeed.launcher.runner", *options, "--no_local_rank", "--module", _RANK, str(folder.path)]


_COMMANDS: dict[str, Callable[[Job, RunFolder, int, int], list[str]]] = {
    "accelerate": _accelerate,
    "torchrun": _torchrun,
    "deepspeed": _deepspeed,
}


class ProcessLaunch(Launch):
    """The processes of a real launcher, one for each node, or that of a command which keeps its streams."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.imported_at = time.time()
        self._processes: list[KeptProcess] = []

    def add(self, command: Sequence[str], environment: dict[str, str], cwd: Path, folder: RunFolder | None) -> None:
        """Start a process. It writes to the log of `folder` or, without one, keeps the controller's streams."""
        if folder is None:
            process = KeptProcess(command, environment, cwd=cwd, stdin=None)
        else:
            with folder.launcher_log.open("ab") as log:
                process = KeptProcess(command, environment, cwd=cwd, stdout=log, stderr=subprocess.STDOUT)
        self._processes.append(process)

    def status(self) -> int | None:
        statuses = [process.status() for process in self._processes]
        return next(filter(None, statuses), None if None in statuses else 0)

    def stop(self) -> None:
        for process in self._processes:
            process.stop()


class RealLauncher:
    """Starts the ranks of a trainer with accelerate, torchrun or deepspeed."""

    def __init__(self, name: str) -> None:
        self._name = name

    def start(self, stack: Stack, job: Job, folder: RunFolder, gpus: Sequence[str]) -> Launch:
        if self._name == "deepspeed" and job.layout.world_size > 1:
            if "deepspeed" not in stack.packages:
                raise CannotRun(f"the deepspeed launcher is not installed in {stack.description}")
            if job.layout.shares_gpu:
                raise CannotRun("the deepspeed launcher starts one rank per GPU, so its ranks cannot share one")
        launch, port = ProcessLaunch(self._name), _free_port()
        try:
            for node in range(job.layout.nodes):
                environment = {
                    **worker_environment(stack, job.layout.devices),
                    **run_environment(job.layout, folder, gpus, node),
                }
                command = [str(stack.python), "-m", *self._arguments(job, folder, port, node)]
                launch.add(command, environment, folder.scratch, folder)
        except BaseException:
            launch.stop()
            raise
        return launch

    def _arguments(self, job: Job, folder: RunFolder, port: int, node: int) -> list[str]:
        if not job.layout.mode.distributed and self._name != "accelerate":
            # torchrun and deepspeed would make a process group of one, so Python itself starts a single process.
            return [_RANK, str(folder.path)]
        return ["samestep.worker.launcher", str(folder.path), *_COMMANDS[self._name](job, folder, port, node)]


def _free_port() -> int:
    with socket.create_server((_HOST, 0)) as listener:
        return int(listener.getsockname()[1])
