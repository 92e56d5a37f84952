"""Watching a run until it ends, and finding the first real reason if it ends badly."""

from __future__ import annotations

import threading
import time
from pathlib import Path

from samestep.errors import CannotRun
from samestep.launch.collectives import DEPARTURE
from samestep.launch.journals import JournalWatch
from samestep.launch.launcher import START_SECONDS, Launch
from samestep.launch.ranks import Rank
from samestep.records import codec
from samestep.records.finding import Finding
from samestep.records.job import RunFolder
from samestep.records.trace import Trace

_POLL_SECONDS = 0.02
_JOURNAL_SECONDS = 0.5
#: After one rank has failed, the time that the others get to report. One of them may have failed first.
_GRACE_SECONDS = 1.0
MAX_LOG_BYTES = 4 << 20


class Interrupted(Exception):
    """The whole session is stopping."""


class Supervisor:
    def __init__(self, folder: RunFolder, ranks: int, launch: Launch, stopping: threading.Event) -> None:
        self._folder = folder
        self._ranks = [Rank(index, folder) for index in range(ranks)]
        self._launch = launch
        self._stopping = stopping
        self._final: dict[int, Trace] = {}
        self._journals = JournalWatch(folder.journals)
        self._next_journal_poll = 0.0

    def watch(self, timeout: float) -> Finding | None:
        """What ended the run early, if anything did. No rank is alive afterwards."""
        try:
            return self._watch(timeout)
        finally:
            for rank in self._ranks:
                rank.kill()
            self._launch.stop()
            self._trim_logs()

    def _watch(self, timeout: float) -> Finding | None:
        # Importing the stack does not count against the case.
        deadline, has_begun = time.monotonic() + START_SECONDS, False
        while not self._in_trouble():
            if len(self._final) == len(self._ranks):
                return self._collective_fault()
            if not has_begun and any(rank.started for rank in self._ranks):
                deadline, has_begun = time.monotonic() + timeout, True
            if time.monotonic() > deadline:
                return self._timed_out(timeout if has_begun else START_SECONDS)
            self._pause()
        deadline = time.monotonic() + _GRACE_SECONDS
        while time.monotonic() < deadline and any(rank.alive and not rank.done for rank in self._ranks):
            self._pause()
        self._pause()  # for whoever reaps a rank to note its status
        return self._first_cause()

    def _pause(self) -> None:
        if self._stopping.wait(_POLL_SECONDS):
            raise Interrupted
        self._trim_logs()

    def _in_trouble(self) -> bool:
        is_over = self._launch.why_over() is not None
        self._read_final_traces()
        if time.monotonic() > self._next_journal_poll:
            self._next_journal_poll = time.monotonic() + _JOURNAL_SECONDS
            if self._collective_fault():
                return True
        return (
            (is_over and len(self._final) < len(self._ranks))
            or any(not trace.finished for trace in self._final.values())
            or any(rank.vanished for rank in self._ranks)
        )

    def _collective_fault(self) -> Finding | None:
        left = {index: "left without an error" for index, trace in self._final.items() if _left_quietly(trace)}
        return next(iter(self._journals.poll(lambda _: left)), None)

    def _read_final_traces(self) -> None:
        for rank in self._ranks:
            if rank.index not in self._final and rank.done:
                self._final[rank.index] = codec.read(Trace, self._folder.trace(rank.index))

    def _first_cause(self) -> Finding | None:
        self._read_final_traces()
        # A disagreement makes the backend abort or return garbage, so it explains whatever errors followed.
        fault = self._collective_fault()
        if fault and fault.kind != DEPARTURE:
            return fault
        if any(trace.unsupported or trace.misconfigured for trace in self._final.values()):
            return None
        failures = [trace.failure for trace in self._final.values() if trace.failure]
        first = min(failures, key=lambda failure: (failure.is_secondary, failure.time), default=None)
        if first and not first.is_secondary:
            return first.finding
        if fault:
            return fault
        why_over = self._launch.why_over()
        if why_over and not any(rank.started for rank in self._ranks):
            raise CannotRun(f"{why_over} before any rank started:\n{tail(self._folder.launcher_log)}")
        vanished = [rank for rank in self._ranks if rank.vanished]
        # A launcher terminates the rest once one rank has died.
        vanished.sort(key=lambda rank: ("without a result" in (end := rank.how_it_ended()), "SIGTERM" in end))
        if vanished and not (why_over and "without a result" in vanished[0].how_it_ended()):
            rank = vanished[0]
            return Finding("crash", f"rank {rank.index} {rank.how_it_ended()}", rank.last_line(), kind="rank died")
        if why_over or not first:
            return Finding("crash", why_over or "a rank ended without a result", kind="launcher died")
        return first.finding

    def _timed_out(self, timeout: float) -> Finding:
        for rank in self._ranks:
            rank.dump_stack()
        places = {rank.index: rank.last_line() for rank in self._ranks if not rank.done}
        return Finding(
            "timeout",
            f"still running after {timeout:g} s",
            next(filter(None, places.values()), None),
            kind="timeout",
            details=tuple((f"rank {index}", f"at {place}") for index, place in places.items() if place),
        )

    def _trim_logs(self) -> None:
        for rank in self._ranks:
            log = self._folder.log(rank.index)
            if log.exists() and log.stat().st_size > MAX_LOG_BYTES:
                with log.open("r+b") as file:
                    file.seek(-MAX_LOG_BYTES // 4, 2)
                    end = file.read(MAX_LOG_BYTES // 4)
                    file.seek(0)
                    file.write(b"[earlier output dropped]\n" + end)
                    file.truncate()


def _left_quietly(trace: Trace) -> bool:
    return trace.finished or bool(trace.failure and trace.failure.left_quietly)


def tail(log: Path, lines: int = 15) -> str:
    return "\n".join(log.read_text(errors="replace").splitlines()[-lines:]) if log.exists() else ""
