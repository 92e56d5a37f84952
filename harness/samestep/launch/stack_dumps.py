"""Reading where the processes of a run stand, from the Python stacks that they dump."""

from __future__ import annotations

import contextlib
import re
import signal
import time
from collections.abc import Sequence

import psutil

from samestep.launch.journals import JournalWatch
from samestep.launch.processes import Process
from samestep.records.finding import Finding
from samestep.records.job import RunFolder
from samestep.records.source import location

_FRAME = re.compile(r'File "(.+)", line (\d+) in (.+)')
_OURS = re.compile(r"/samestep/(virtual|worker)/|^<")
_PLUMBING = re.compile(r"^torch/|^typing_extensions|/lib/python[\d.]+/")
_DUMP_SECONDS = 3.0


def last_line(folder: RunFolder, process: Process) -> str | None:
    """Where the main thread stood in its last dump, outside torch, samestep and Python's own library."""
    return next((place for place, _ in _frames(folder, process) if not _PLUMBING.search(place)), None)


def timeout_finding(
    folder: RunFolder, processes: Sequence[Process], seconds: float, journals: JournalWatch, *, whole_stacks: bool
) -> Finding:
    """The finding of a run that is still going, with the line at which each of `processes` stands."""
    _request_dumps(folder, processes)
    places, waits = {process.pid: last_line(folder, process) for process in processes}, journals.waits()
    rows: list[tuple[str, str]] = []
    for process in processes:
        label = f"pid {process.pid}" if process.rank is None else f"rank {process.rank}"
        where = f"at {place}" if (place := places[process.pid]) else "is in no line of the program"
        rows.append((label, f"{where}, waiting in {call.kind}" if (call := waits.get(process.pid)) else where))
        rows += [("", f"{line} in {function}") for line, function in _frames(folder, process) if whole_stacks]
    # A rank that waits in a collective is only held up by one that does not.
    cause = next(filter(None, (places[pid] for pid in sorted(places, key=waits.__contains__))), None)
    return Finding("timeout", f"still running after {seconds:g} s", cause, kind="timeout", details=tuple(rows))


def _request_dumps(folder: RunFolder, processes: Sequence[Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if running := process.if_ours():
                running.send_signal(signal.SIGURG)
    deadline = time.monotonic() + _DUMP_SECONDS
    dumps: list[str] = []
    while time.monotonic() < deadline:
        time.sleep(0.1)
        earlier, dumps = dumps, [_dump(folder, process) for process in processes]
        if all(dumps) and dumps == earlier:
            return


def _dump(folder: RunFolder, process: Process) -> str:
    file = folder.stacks(process.pid)
    return file.read_text(errors="replace") if file.exists() else ""


def _frames(folder: RunFolder, process: Process) -> list[tuple[str, str]]:
    """The place and the function of each frame of the main thread, which a dump lists last."""
    threads = [frames for block in _dump(folder, process).split("\n\n") if (frames := _FRAME.findall(block))]
    main = threads[-1] if threads else []
    return [(location(file, int(line)), name) for file, line, name in main if not _OURS.search(file)]
