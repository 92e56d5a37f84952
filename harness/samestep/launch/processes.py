"""The processes of a run, as the supervisor knows them from the events that they report."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import psutil

from samestep.launch.journals import LineReader, is_running
from samestep.records import codec
from samestep.records.collective import Member
from samestep.records.events import Event, EventKind
from samestep.records.finding import Finding
from samestep.records.job import RunFolder

#: The events that end a process, the most telling first.
_LAST_EVENTS: tuple[EventKind, ...] = ("finished", "unsupported", "misconfigured", "failed", "exiting")


@dataclass
class Process:
    """One Python process of a run. It is a rank if its launcher or its process group gave it a number."""

    #: The id that the process knows itself by, and the one under which this machine knew it while it ran.
    pid: int
    host_pid: int | None
    rank: int | None = None
    #: The first event of each kind.
    events: dict[EventKind, Event] = field(default_factory=dict)

    @property
    def launch(self) -> str | None:
        return self.events["started"].launch if "started" in self.events else None

    @property
    def suite(self) -> int | None:
        """The id of the pytest process whose tests answer for this process, which may be its own."""
        if "testing" in self.events:
            return self.pid
        return self.events["started"].suite if "started" in self.events else None

    @property
    def last_event(self) -> Event | None:
        """How the process said that it ended, or None if it has not."""
        return next((self.events[kind] for kind in _LAST_EVENTS if kind in self.events), None)

    @property
    def status(self) -> int | None:
        return self.events["reaped"].status if "reaped" in self.events else None

    @property
    def is_running(self) -> bool:
        return self.host_pid is not None and is_running(self.host_pid)

    @property
    def has_vanished(self) -> bool:
        """Whether the process ended without reporting how."""
        return self.last_event is None and (self.status is not None or not self.is_running)

    @property
    def has_left_cleanly(self) -> bool:
        return self.last_event is not None and self.last_event.kind == "exiting" and self.last_event.status == 0

    def describe_status(self) -> str:
        if self.status is None:
            return "ended without a result"
        if self.status >= 0:
            return f"exited with status {self.status} before it finished"
        with contextlib.suppress(ValueError):
            return f"was killed by {signal.Signals(-self.status).name}"
        return f"was killed by signal {-self.status}"

    def if_ours(self) -> psutil.Process | None:
        """The running process. The id of one that ended long ago may be a stranger's by now."""
        with contextlib.suppress(psutil.Error):
            if self.is_running and psutil.Process() in (process := psutil.Process(self.host_pid)).parents():
                return process
        return None


class Processes:
    """Follows the events file of a run while its processes write it."""

    def __init__(self, folder: RunFolder, host_pid: Callable[[int], int | None]) -> None:
        self._host_pid = host_pid
        self._reader = LineReader(folder.events)
        self._by_pid: dict[int, Process] = {}
        self._events: dict[EventKind, list[Event]] = {}

    def __iter__(self) -> Iterator[Process]:
        return iter(self._by_pid.values())

    @property
    def ranks(self) -> list[Process]:
        return sorted((process for process in self if process.rank is not None), key=lambda each: each.rank or 0)

    @property
    def idle_ranks(self) -> set[int]:
        """The ranks that have ended by themselves. A rank's helpers inherit its number, and may end before it."""
        ranks = [(process.rank, process) for process in self if process.rank is not None]
        left = {rank for rank, process in ranks if process.has_left_cleanly}
        return left - {rank for rank, process in ranks if not process.last_event and process.is_running}

    def by_pid(self, pid: int) -> Process:
        if pid not in self._by_pid:
            self._by_pid[pid] = Process(pid, self._host_pid(pid))
        return self._by_pid[pid]

    def events(self, *kinds: EventKind) -> list[Event]:
        """The events of these kinds so far, earliest first."""
        return sorted((event for kind in kinds for event in self._events.get(kind, ())), key=lambda event: event.time)

    def read(self) -> None:
        for event in (codec.loads(Event, line) for line in self._reader.new_lines()):
            if event.kind == "started" and self.by_pid(event.pid).last_event:
                del self._by_pid[event.pid]  # in a long run, the system gives an ended process's id to a new one
            process = self.by_pid(event.pid)
            process.events.setdefault(event.kind, event)
            process.rank = process.rank if event.rank is None else event.rank
            self._events.setdefault(event.kind, []).append(event)

    def finding_of(self, event: Event) -> Finding:
        """The finding of an error's event, with the rank that met it."""
        # A DataLoader or `spawn` catches the error in a child, and raises its text again in the parent.
        raised = self.events("raised") if "Traceback" in event.text else []
        source = next(
            (other for other in reversed(raised) if other.pid != event.pid and other.text in event.text), event
        )
        assert source.finding
        rank = self._by_pid[event.pid].rank
        return dataclasses.replace(source.finding, rank=rank) if source.finding.rank is None else source.finding

    def placement_findings(self) -> list[Finding]:
        """The broken device rules, once for each operation and line, however many ranks met it."""
        distinct: dict[tuple[str, str | None], Finding] = {}
        for finding in sorted(map(self.finding_of, self.events("violation", "failed")), key=lambda f: f.rank or 0):
            if finding.check == "placement":
                distinct.setdefault((finding.kind, finding.location), finding)
        return list(distinct.values())

    def departures(self, members: list[Member]) -> dict[int, str | None]:
        """The ranks that left of their own accord. A launcher ends the others, which says nothing about them."""
        self.read()
        members = [*members, *self._yet_to_join(members)]
        gone = [member for member in members if not self.by_pid(member.pid).is_running]
        self.read()
        last: dict[int, Event | None] = {}
        for member in members:
            process = self.by_pid(member.pid)
            process.rank = member.rank
            if member in gone or (process.last_event and process.last_event.kind != "exiting"):
                last[member.rank] = process.last_event
        own = {rank: _in_words(event) for rank, event in last.items() if event and event.cause != "peer"}
        silent = [rank for rank, event in last.items() if event is None]
        if own or len(silent) == len(members):
            return {**own}
        return dict.fromkeys(silent, "was killed")

    def _yet_to_join(self, members: list[Member]) -> list[Member]:
        joined = [self._by_pid.get(member.pid) for member in members]
        launches = {process.launch for process in joined if process} - {None}
        return [
            Member(members[0].world, process.rank, process.pid)
            for process in self
            if process.launch in launches and process.rank is not None
            if all(process.rank != member.rank and process.pid != member.pid for member in members)
        ]

    def are_idle(self) -> bool:
        """Whether all processes together use next to no processor time, over a second or two."""

        def used() -> float:
            with contextlib.suppress(psutil.Error):
                running = filter(None, (process.if_ours() for process in self))
                return float(sum(sum(process.cpu_times()[:2]) for process in running))
            return math.nan

        before = used()
        time.sleep(2)
        return abs(used() - before) < 0.1

    def kill_ranks(self) -> None:
        self.read()
        kill(self.ranks)


def kill(ranks: list[Process]) -> None:
    """End the ranks and their descendants, and wait until they are gone."""
    running = [process for rank in ranks if (process := rank.if_ours())]
    for process in running:
        with contextlib.suppress(psutil.Error):
            for member in (*process.children(recursive=True), process):
                with contextlib.suppress(psutil.Error):
                    member.kill()
    deadline = time.monotonic() + 5
    while any(is_running(process.pid) for process in running) and time.monotonic() < deadline:
        time.sleep(0.002)


def _in_words(event: Event) -> str:
    if event.kind == "failed" and event.finding:
        return f"failed at {event.finding.location} with {event.finding.message}"
    return event.text
