"""Running anyone's command on virtual or real GPUs, and watching it for findings."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import samestep
from samestep.errors import UsageError
from samestep.host.process import KeptProcess
from samestep.launch.collectives import DEPARTURE
from samestep.launch.environment import stack_environment
from samestep.launch.gpus import real_gpus
from samestep.launch.journals import JournalWatch
from samestep.launch.leases import lease_gpus
from samestep.launch.program_events import ProgramEvents
from samestep.records import codec
from samestep.records.finding import Finding
from samestep.records.program import INSTRUCTIONS_VARIABLE, Instructions
from samestep.stacks.stack import Stack

_POLL_SECONDS = 0.1
#: After the first sign of a disagreement, the time that the other ranks get to reach their own lines.
_GRACE_SECONDS = 1.5


@dataclass(frozen=True)
class Program:
    command: Sequence[str]
    stack: Stack
    devices: str
    gpus: int
    keep_going: bool = False
    timeout: float | None = None


@dataclass(frozen=True)
class Outcome:
    #: None if samestep had to stop the command.
    status: int | None
    findings: list[Finding]


def run_program(program: Program) -> Outcome:
    with (
        lease_gpus(program.gpus, threading.Event())
        if program.devices == "cuda"
        else contextlib.nullcontext([]) as gpus,
        tempfile.TemporaryDirectory(prefix="samestep-exec-", ignore_cleanup_errors=True) as folder,
    ):
        environment = _environment(program, folder, gpus)
        if shutil.which(program.command[0], path=environment["PATH"]) is None:
            raise UsageError(f"cannot run {program.command[0]}: no such program in {program.stack.bin} or on PATH")
        process = KeptProcess(program.command, environment, stdin=None)
        try:
            return _watch(process, Path(folder), program.timeout)
        finally:
            process.stop()


def _environment(program: Program, folder: str, gpus: Sequence[str]) -> dict[str, str]:
    environment = stack_environment(program.stack)
    startup = Path(samestep.__file__).parent / "worker/command/startup"
    environment["PYTHONPATH"] = os.pathsep.join([str(startup), environment["PYTHONPATH"]])
    environment[INSTRUCTIONS_VARIABLE] = codec.dumps(
        Instructions(folder, program.devices, program.gpus, program.keep_going)
    )
    if program.devices == "cuda":
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    elif not _chooses_virtual_devices(environment.get("CUDA_VISIBLE_DEVICES", ""), program.gpus):
        environment.pop("CUDA_VISIBLE_DEVICES", None)
    return environment


def _chooses_virtual_devices(visible: str, gpus: int) -> bool:
    """Otherwise the variable speaks of the machine's real GPUs, or only hides them."""
    first = visible.partition(",")[0].strip()
    return first.isdecimal() and int(first) < gpus and not real_gpus()


def _watch(process: KeptProcess, folder: Path, timeout: float | None) -> Outcome:
    events, journals = ProgramEvents(folder), JournalWatch(folder)
    started = time.monotonic()
    troubled_since: float | None = None
    while True:
        status, now = process.status(), time.monotonic()
        findings = journals.poll(events.departures)
        troubled_since = (troubled_since or now) if findings else None
        if status is not None or (troubled_since is not None and now - troubled_since > _GRACE_SECONDS):
            break
        if timeout is not None and now - started > timeout and not findings:
            events.read()
            findings = [events.timeout_finding(timeout)]
            break
        time.sleep(_POLL_SECONDS)
    events.read()
    placement = events.placement_findings()
    if placement and events.ended_by_placement():
        findings = [finding for finding in findings if finding.kind != DEPARTURE]  # that is why the rank left
    return Outcome(status, [*placement, *findings])
