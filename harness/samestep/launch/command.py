"""Starting a user's command, so that every Python process of it gets the devices and reports to the supervisor."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import samestep
from samestep.errors import Misconfigured
from samestep.launch.environment import stack_environment
from samestep.launch.gpus import real_gpus
from samestep.launch.launcher import Launch
from samestep.launch.real import ProcessLaunch
from samestep.records.job import RUN_FOLDER_VARIABLE, Command, Job, RunFolder
from samestep.stacks.stack import Stack

_STARTUP = Path(samestep.__file__).parent / "worker/command/startup"


class CommandLauncher:
    """Starts a command as it was typed. The command itself starts any ranks."""

    def start(self, stack: Stack, job: Job, folder: RunFolder, gpus: Sequence[str]) -> Launch:
        command = job.workload
        assert isinstance(command, Command)
        environment = stack_environment(stack)
        environment["PYTHONPATH"] = os.pathsep.join([str(_STARTUP), environment["PYTHONPATH"]])
        environment[RUN_FOLDER_VARIABLE] = str(folder.path)
        if job.layout.devices == "cuda":
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        elif not _chooses_virtual_devices(environment.get("CUDA_VISIBLE_DEVICES", ""), job.layout.gpus):
            environment.pop("CUDA_VISIBLE_DEVICES", None)
        program = command.words[0]
        if not shutil.which(Path(command.folder, program) if "/" in program else program, path=environment["PATH"]):
            raise Misconfigured(f"cannot run {program}: no such program in {stack.bin} or on PATH")
        launch = ProcessLaunch("the command")
        launch.add(command.words, environment, Path(command.folder), None if command.keeps_streams else folder)
        return launch


def _chooses_virtual_devices(visible: str, gpus: int) -> bool:
    """False where CUDA_VISIBLE_DEVICES speaks of the machine's real GPUs, or only hides them."""
    first = visible.partition(",")[0].strip()
    return first.isdecimal() and int(first) < gpus and not real_gpus()
