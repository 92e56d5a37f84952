"""Starting a user's command, so that every Python process of it gets the devices and reports to the supervisor."""

from __future__ import annotations

import itertools
import os
import shutil
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from samestep.credentials import reveal
from samestep.errors import Misconfigured
from samestep.host.process import KeptProcess
from samestep.launch.command_log import CommandLog
from samestep.launch.environment import import_folder, launch_variables, stack_environment
from samestep.launch.gpus import real_gpus
from samestep.launch.launcher import Launch
from samestep.records.job import RUN_FOLDER_VARIABLE, Job, RunFolder
from samestep.sandbox.plan import Program
from samestep.stacks.stack import STARTUP, Stack

_VISIBLE = "CUDA_VISIBLE_DEVICES"


class CommandLaunch(Launch):
    """The process of a command. Unless it keeps the controller's streams, its output goes to a log."""

    name = "the command"

    def __init__(self, process: KeptProcess, folder: RunFolder) -> None:
        self.imported_at = time.time()
        self._process = process
        self._log = CommandLog(process.popen.stdout, folder) if process.popen.stdout else None

    def status(self) -> int | None:
        return self._process.status()

    def stop(self) -> None:
        self._process.stop()
        if self._log:
            self._log.close()


class CommandLauncher:
    """Starts a command as it was typed, with nothing to confine it. The command itself starts any ranks."""

    def start(self, stack: Stack, job: Job, folder: RunFolder, gpus: Sequence[str]) -> Launch:
        command = job.command
        inherited = stack_environment(stack) | (launch_variables() if command.keeps_variables else {})
        program = program_of(stack, job, folder, gpus, inherited)
        words, environment, cwd = program.words, program.environment, Path(program.folder)
        if command.keeps_streams:
            return CommandLaunch(KeptProcess(words, environment, cwd=cwd, stdin=None), folder)
        process = KeptProcess(words, environment, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        return CommandLaunch(process, folder)


def program_of(stack: Stack, job: Job, folder: RunFolder, gpus: Sequence[str], inherited: dict[str, str]) -> Program:
    """Return the job's command with the variables that attach samestep to its Python processes."""
    command = job.command
    words = [_filled(word, job) for word in command.words]
    environment = inherited | {name: _filled(value, job) for name, value in command.env.items()}
    search_path = [str(STARTUP), str(import_folder()), *environment["PYTHONPATH"].split(os.pathsep)]
    environment["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(search_path))
    environment["PATH"] += os.pathsep + str(STARTUP.with_name("vllm") / "bin")
    environment[RUN_FOLDER_VARIABLE] = str(folder.path)
    _choose_gpus(environment, job, gpus)
    if not shutil.which(Path(command.folder, words[0]) if "/" in words[0] else words[0], path=environment["PATH"]):
        raise Misconfigured(
            f"cannot run {words[0]}: no such program in {stack.bin} or on PATH; if a package provides it, "
            "add that with --with"
        )
    folder.imports.symlink_to(import_folder())
    os.mkfifo(folder.secrets)
    return Program(words, command.folder, environment)


def _filled(text: str, job: Job) -> str:
    text = reveal(text)  # a line that reruns a case has masks in its URLs
    return text.replace("{gpus}", str(job.layout.gpus)) if job.is_observed else text


def _choose_gpus(environment: dict[str, str], job: Job, gpus: Sequence[str]) -> None:
    """A command's own CUDA_VISIBLE_DEVICES counts among the job's GPUs, whether those are real or virtual."""
    visible = environment.get(_VISIBLE)
    entries = (entry.strip() for entry in (visible or "").split(","))
    indices = list(itertools.takewhile(lambda entry: entry.isdecimal() and int(entry) < len(gpus), entries))
    # On a machine with GPUs, the variable of the user's shell has chosen those that the job may have.
    is_own = indices and (_VISIBLE in job.command.env or not real_gpus())
    if visible is not None or job.layout.devices == "cuda":
        environment[_VISIBLE] = ",".join([gpus[int(index)] for index in indices] if is_own else gpus)
