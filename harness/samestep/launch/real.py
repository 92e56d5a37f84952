"""The launchers that users run: accelerate, torchrun and deepspeed."""

from __future__ import annotations

import os
import socket
import subprocess
import time
from collections.abc import Callable

from samestep.errors import CannotRun
from samestep.launch.environment import worker_environment
from samestep.launch.launcher import Launch, run_environment
from samestep.launch.process import KeptProcess
from samestep.records.job import Job, RunFolder
from samestep.stacks.stack import Stack

_RANK = "samestep.worker.rank"
_HOST = "127.0.0.1"


def _accelerate(job: Job, folder: RunFolder, port: int) -> list[str]:
    options = [f"--config_file={folder.accelerate_config}", f"--main_process_ip={_HOST}", f"--main_process_port={port}"]
    return ["accelerate.commands.launch", *options, "--module", _RANK, str(folder.path), "--configured"]


def _torchrun(job: Job, folder: RunFolder, port: int) -> list[str]:
    options = [f"--nproc-per-node={job.ranks}", f"--master-addr={_HOST}", f"--master-port={port}"]
    return ["torch.distributed.run", *options, "--module", _RANK, str(folder.path)]


def _deepspeed(job: Job, folder: RunFolder, port: int) -> list[str]:
    # It starts a rank per visible GPU. An empty host file keeps it from the machines of a cluster's default one.
    options = [f"--master_addr={_HOST}", f"--master_port={port}", f"--hostfile={os.devnull}"]
    return ["deepspeed.launcher.runner", *options, "--no_local_rank", "--module", _RANK, str(folder.path)]


_COMMANDS: dict[str, Callable[[Job, RunFolder, int], list[str]]] = {
    "accelerate": _accelerate,
    "torchrun": _torchrun,
    "deepspeed": _deepspeed,
}


class _RealLaunch:
    def __init__(self, name: str, command: list[str], environment: dict[str, str], folder: RunFolder) -> None:
        self.born = time.time()
        self._name = name
        with folder.launcher_log.open("ab") as log:
            self._process = KeptProcess(command, environment, cwd=folder.scratch, stdout=log, stderr=subprocess.STDOUT)

    def why_over(self) -> str | None:
        status = self._process.status()
        return None if status is None else f"{self._name} ended with status {status}"

    def stop(self) -> None:
        self._process.stop()


class RealLauncher:
    def __init__(self, name: str) -> None:
        self._name = name

    def start(self, stack: Stack, job: Job, folder: RunFolder) -> Launch:
        if job.ranks == 1 and self._name != "accelerate":
            # These two would make a process group of one. Their users start a single process with Python itself.
            arguments = [_RANK, str(folder.path)]
        elif self._name == "deepspeed" and "deepspeed" not in stack.packages:
            raise CannotRun(f"the deepspeed launcher is not installed in {stack.description}")
        else:
            arguments = [
                "samestep.worker.launcher",
                str(folder.path),
                *_COMMANDS[self._name](job, folder, _free_port()),
            ]
        environment = {**worker_environment(stack, job.devices), **run_environment(job, folder)}
        return _RealLaunch(self._name, [str(stack.python), "-m", *arguments], environment, folder)

    def close(self) -> None:
        """Nothing outlives a launch."""


def _free_port() -> int:
    with socket.create_server((_HOST, 0)) as listener:
        return int(listener.getsockname()[1])
