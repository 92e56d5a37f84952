"""The supervisor's side of a test suite: a fault in the ranks of one test ends those ranks, and not the whole run."""

from __future__ import annotations

import contextlib
import time

import psutil

from samestep.launch.collectives import DEPARTURE
from samestep.launch.journals import JournalWatch, World
from samestep.launch.processes import Process, Processes, kill
from samestep.records import codec
from samestep.records.events import Event
from samestep.records.finding import Finding
from samestep.records.job import RunFolder
from samestep.records.suite import INTERRUPT, Remark, question_file, remarks_file

#: The time that a test gets to notice that its ranks are gone. One that waits on a queue or a pool never does.
_NOTICE_SECONDS = 4.0


class SuiteWatch:
    """Follows the worlds of a run, and hands each fault to the pytest process whose test started the ranks.

    There is one such process for each xdist worker. A world that no test started is left to the supervisor.
    """

    def __init__(self, folder: RunFolder, processes: Processes, journals: JournalWatch, grace_seconds: float) -> None:
        #: The faults that have failed a test.
        self.faults: list[Finding] = []
        self._folder = folder
        self._processes = processes
        self._journals = journals
        self._grace_seconds = grace_seconds
        self._troubled_since: dict[str, float] = {}
        self._interrupt_at: dict[int, float] = {}
        self._remarked: set[int] = set()

    def asking(self) -> list[int]:
        """The pytest processes that wait for the remarks on a test."""
        suites = (event.pid for event in self._processes.events("testing"))
        return [suite for suite in suites if question_file(self._folder, suite).exists()]

    def poll(self) -> list[Finding]:
        """Serve the tests, and return the faults that belong to none of them."""
        asking = set(self.asking())  # before the journals are read, so that they hold all that those tests did
        self._processes.read()
        worlds = self._journals.worlds(self._processes.departures)
        now, unclaimed = time.monotonic(), []
        self._troubled_since = {w.name: self._troubled_since.get(w.name, now) for w in worlds if w.faults}
        for world in worlds:
            ranks = [self._processes.by_pid(member.pid) for member in world.members]
            suites = {rank.suite for rank in ranks}
            if len(suites) > 1 or (suite := suites.pop()) is None:
                unclaimed += world.faults
            elif not world.faults:
                if suite in asking and not any(rank.is_running for rank in ranks):
                    self._journals.forget(world)
            elif now - self._troubled_since[world.name] > self._grace_seconds or not _running(ranks, suite):
                self._end(world, ranks, suite)
            else:
                asking.discard(suite)  # the answer waits until the other ranks have had their time to report
        for suite in asking:
            self._answer(suite)
        self._interrupt_stuck_tests()
        return unclaimed

    def _end(self, world: World, ranks: list[Process], suite: int) -> None:
        for fault in world.faults:
            fails_test = fault.kind != DEPARTURE or _left_without_an_error(ranks)
            self._remark(suite, Remark(fault, fails_test))
            if fails_test:
                self.faults.append(fault)
                self._interrupt_at[suite] = time.monotonic() + _NOTICE_SECONDS
        kill(_running(ranks, suite))
        self._journals.forget(world)

    def _answer(self, suite: int) -> None:
        for event in self._processes.events("raised", "violation", "failed", "exiting"):
            if self._is_news_for(suite, event):
                self._remarked.add(id(event))
                quote = event.text if event.kind == "raised" else ""
                self._remark(suite, Remark(self._processes.finding_of(event), quote=quote))
        self._interrupt_at.pop(suite, None)
        question_file(self._folder, suite).unlink(missing_ok=True)

    def _is_news_for(self, suite: int, event: Event) -> bool:
        is_placement = event.finding is not None and event.finding.check == "placement"
        is_new = is_placement and id(event) not in self._remarked
        return is_new and event.pid != suite and self._processes.by_pid(event.pid).suite == suite

    def _remark(self, suite: int, remark: Remark) -> None:
        with remarks_file(self._folder, suite).open("a", encoding="utf-8") as file:
            file.write(f"{codec.dumps(remark)}\n")

    def _interrupt_stuck_tests(self) -> None:
        for suite, moment in list(self._interrupt_at.items()):
            if time.monotonic() > moment and (process := self._processes.by_pid(suite).if_ours()):
                # The test's own clean-up may wait for the ranks too.
                self._interrupt_at[suite] = time.monotonic() + _NOTICE_SECONDS
                with contextlib.suppress(psutil.Error):
                    process.send_signal(INTERRUPT)


def _running(ranks: list[Process], suite: int) -> list[Process]:
    """The pytest process may be one of the ranks itself, and is never ended."""
    return [rank for rank in ranks if rank.pid != suite and rank.is_running]


def _left_without_an_error(ranks: list[Process]) -> bool:
    """Whether a rank skipped a collective. If it failed or was killed instead, the test may have meant it to."""
    endings = [event for rank in ranks if (event := rank.last_event) and event.cause != "peer"]
    return bool(endings) and not any(event.finding for event in endings)
