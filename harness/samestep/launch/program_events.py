"""What the processes of a program under `samestep exec` have reported, and the findings that follow from it."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from samestep.launch.journals import is_running
from samestep.records import codec
from samestep.records.collective import Member
from samestep.records.finding import Finding
from samestep.records.program import EVENTS_SUFFIX, STACKS_SUFFIX, Event
from samestep.records.source import location

_FRAME = re.compile(r'File "(.+)", line (\d+) in (.+)')
_OURS = re.compile(r"/samestep/(virtual|worker)/|^<frozen")
_PLUMBING = re.compile(r"^torch/|^typing_extensions|/lib/python[\d.]+/")
_DUMP_SECONDS = 3.0


@dataclass
class _Process:
    pid: int
    events: list[Event] = field(default_factory=list)
    offset: int = 0
    rank: int | None = None

    @property
    def launch(self) -> str | None:
        return self.events[0].launch if self.events else None

    @property
    def ending(self) -> Event | None:
        """An exception that ended it, or else its first move to exit."""
        endings = [event for event in self.events if event.kind in ("failed", "exiting")]
        return min(endings, key=lambda event: event.kind != "failed", default=None)


class ProgramEvents:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._processes: dict[int, _Process] = {}

    def read(self) -> None:
        for path in sorted(self._folder.glob(f"*{EVENTS_SUFFIX}")):
            process = self._processes.setdefault(int(path.stem), _Process(int(path.stem)))
            if path.stat().st_size > process.offset:
                whole_lines, newline, _ = path.read_bytes()[process.offset :].rpartition(b"\n")
                process.offset += len(whole_lines) + len(newline)
                for event in (codec.loads(Event, line) for line in whole_lines.decode().splitlines()):
                    process.events.append(event)
                    process.rank = process.rank if event.rank is None else event.rank

    def placement_findings(self) -> list[Finding]:
        """Once for each operation and line, however many ranks met it."""
        distinct: dict[tuple[str, str | None], Finding] = {}
        for process in sorted(self._processes.values(), key=lambda process: process.rank or 0):
            for finding in self._placement_findings(process):
                ranked = dataclasses.replace(finding, rank=process.rank) if finding.rank is None else finding
                distinct.setdefault((finding.kind, finding.location), ranked)
        return list(distinct.values())

    def _placement_findings(self, process: _Process) -> Iterator[Finding]:
        for event in process.events:
            if event.finding is None or event.kind not in ("violation", "failed"):
                continue
            # A DataLoader or `spawn` catches the error in a child, and raises its text again in the parent.
            others = (other for other in self._processes.values() if other is not process)
            quoted = [
                raised.finding
                for other in others
                for raised in other.events
                if raised.kind == "raised"
                and raised.finding
                and "Traceback" in event.text
                and raised.text in event.text
            ]
            finding = quoted[-1] if quoted else event.finding
            if finding.check == "placement":
                yield finding

    def departures(self, members: list[Member]) -> dict[int, str | None]:
        """The ranks that left of their own accord. A launcher ends the others, which says nothing about them."""
        self.read()
        members = [*members, *self._yet_to_join(members)]
        gone = [member for member in members if not is_running(member.pid)]
        self.read()
        endings: dict[int, Event | None] = {}
        for member in members:
            process = self._processes.setdefault(member.pid, _Process(member.pid))
            process.rank = member.rank
            if member in gone or (process.ending and process.ending.kind == "failed"):
                endings[member.rank] = process.ending
        own = {rank: _in_words(ending) for rank, ending in endings.items() if ending and not ending.lost_peer}
        silent = [rank for rank, ending in endings.items() if ending is None]
        if own or len(silent) == len(members):
            return {**own}
        return dict.fromkeys(silent, "was killed")

    def _yet_to_join(self, members: list[Member]) -> list[Member]:
        joined = [self._processes.get(member.pid) for member in members]
        launches = {process.launch for process in joined if process} - {None}
        return [
            Member(members[0].world, process.rank, process.pid)
            for process in self._processes.values()
            if process.launch in launches and process.rank is not None
            if all(process.rank != member.rank and process.pid != member.pid for member in members)
        ]

    def ended_by_placement(self) -> bool:
        endings = (process.ending for process in self._processes.values())
        return any(ending and ending.finding and ending.finding.check == "placement" for ending in endings)

    def timeout_finding(self, seconds: float) -> Finding:
        """With the stack of every rank or, in a program without ranks, of every Python process."""
        running = [process for process in self._processes.values() if self._is_ours(process.pid)]
        shown = sorted((each for each in running if each.rank is not None), key=lambda each: each.rank or 0) or running
        rows: list[tuple[str, str]] = []
        places: list[str] = []
        for process, frames in zip(shown, self._stacks(shown), strict=True):
            label = f"pid {process.pid}" if process.rank is None else f"rank {process.rank}"
            lines = [f"{place} in {function}" for place, function in frames] or ["gave no stack"]
            rows += [(label if index == 0 else "", line) for index, line in enumerate(lines)]
            places += [place for place, _ in frames if not _PLUMBING.search(place)]
        message = f"still running after {seconds:g} s"
        return Finding("timeout", message, next(iter(places), None), kind="timeout", details=tuple(rows))

    @staticmethod
    def _is_ours(pid: int) -> bool:
        """The id of a process that ended long ago may be a stranger's by now."""
        try:
            return is_running(pid) and psutil.Process() in psutil.Process(pid).parents()
        except psutil.Error:
            return False

    def _stacks(self, processes: list[_Process]) -> list[list[tuple[str, str]]]:
        for process in processes:
            with contextlib.suppress(psutil.Error):
                psutil.Process(process.pid).send_signal(signal.SIGURG)
        files = [self._folder / f"{process.pid}{STACKS_SUFFIX}" for process in processes]
        deadline = time.monotonic() + _DUMP_SECONDS
        dumps: list[str] = []
        while time.monotonic() < deadline:
            time.sleep(0.1)
            earlier, dumps = dumps, [file.read_text(errors="replace") if file.exists() else "" for file in files]
            if all(dumps) and dumps == earlier:
                break
        main_threads = (dump.strip().split("\n\n")[-1] for dump in dumps)
        return [
            [(location(file, int(line)), name) for file, line, name in _FRAME.findall(dump) if not _OURS.search(file)]
            for dump in main_threads
        ]


def _in_words(ending: Event) -> str:
    if ending.kind == "failed" and ending.finding:
        return f"failed at {ending.finding.location} with {ending.finding.message}"
    return ending.text
