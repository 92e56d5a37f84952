"""Starting a user's command, so that every Python process of it gets the devices and reports to the supervisor."""

from __future__ import annotations

import os
import shutil
import zlib
from collections.abc import Sequence
from pathlib import Path

import samestep
from samestep.credentials import reveal
from samestep.errors import Misconfigured
from samestep.launch.environment import launch_variables, stack_environment, worker_environment
from samestep.launch.gpus import real_gpus
from samestep.launch.launcher import Launch, run_environment
from samestep.launch.real import ProcessLaunch
from samestep.records.job import RUN_FOLDER_VARIABLE, Command, Job, RunFolder
from samestep.stacks.stack import Stack

_STARTUP = Path(samestep.__file__).parent / "worker/command/startup"


class CommandLauncher:
    """Starts a command as it was typed. The command itself starts any ranks."""

    def start(self, stack: Stack, job: Job, folder: RunFolder, gpus: Sequence[str]) -> Launch:
        command = job.workload
        assert isinstance(command, Command)
        is_checked = job.task == "check"
        environment = worker_environment(stack, job.layout.devices) if is_checked else stack_environment(stack)
        if command.keeps_variables:
            environment |= launch_variables()
        if is_checked:
            environment |= run_environment(job.layout, folder, gpus)
            environment.pop("CUDA_VISIBLE_DEVICES")
            folder.recording.mkdir()
        ours = [str(_STARTUP), environment["PYTHONPATH"].split(os.pathsep)[0]]
        words, own = (
            [_filled(word, job) for word in command.words],
            {k: _filled(v, job) for k, v in command.env.items()},
        )
        environment |= own
        environment["PYTHONPATH"] = os.pathsep.join(
            dict.fromkeys([*ours, *environment["PYTHONPATH"].split(os.pathsep)])
        )
        environment[RUN_FOLDER_VARIABLE] = str(folder.path)
        if job.layout.devices == "cuda":
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        elif not _chooses_virtual_devices(environment.get("CUDA_VISIBLE_DEVICES", ""), job.layout.gpus):
            environment.pop("CUDA_VISIBLE_DEVICES", None)
        program = words[0]
        if not shutil.which(Path(command.folder, program) if "/" in program else program, path=environment["PATH"]):
            raise Misconfigured(
                f"cannot run {program}: no such program in {stack.bin} or on PATH; if a package provides it, "
                "add that with --with"
            )
        checksums = (zlib.crc32(os.fsencode(f"{name}={value}")) for name, value in environment.items())
        folder.inherited.write_text(" ".join(map(str, checksums)), encoding="utf-8")
        launch = ProcessLaunch("the command")
        launch.add(words, environment, Path(command.folder), None if command.keeps_streams else folder)
        return launch


def _filled(text: str, job: Job) -> str:
    text = reveal(text)  # a replay's words come from a trace, in which credentials are masked
    return text.replace("{gpus}", str(job.layout.gpus)) if job.task == "check" else text


def _chooses_virtual_devices(visible: str, gpus: int) -> bool:
    """False where CUDA_VISIBLE_DEVICES speaks of the machine's real GPUs, or only hides them."""
    first = visible.partition(",")[0].strip()
    return first.isdecimal() and int(first) < gpus and not real_gpus()
