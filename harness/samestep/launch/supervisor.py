"""Watching a run until it ends, and finding the first real reason if it ends badly."""

from __future__ import annotations

import math
import signal
import threading
import time
from dataclasses import replace
from pathlib import Path

from samestep.errors import CannotRun
from samestep.launch.collectives import DEPARTURE
from samestep.launch.journals import JournalWatch
from samestep.launch.launcher import START_SECONDS, Launch
from samestep.launch.processes import Processes
from samestep.launch.stack_dumps import last_line, timeout_finding
from samestep.launch.suites import SuiteWatch
from samestep.progress import Notify, Progress
from samestep.records.events import Event, EventKind, Outcome
from samestep.records.finding import Finding, Kind
from samestep.records.job import Command, Job, RunFolder

_POLL_SECONDS = 0.02
_JOURNAL_SECONDS = 0.25
#: After the first sign of trouble, the time that the other ranks get to report. One of them may have failed first.
_GRACE_SECONDS = 1.5
#: When the time of a rehearsal is up, what its ranks get to list their epochs.
_LAST_SECONDS = 8.0
MAX_LOG_BYTES = 4 << 20
DROPPED = b"[earlier output dropped]\n"
#: The statuses of a launcher that something outside the run has ended, or whose keeper it has.
_KILLED = (128 + signal.SIGKILL, 128 + signal.SIGTERM, 128 + signal.SIGHUP, -signal.SIGKILL)


class Interrupted(Exception):
    """The whole session is stopping."""


class PortTaken(CannotRun):
    """Another program bound the port that the launcher was given."""


class Supervisor:
    """Follows one run of any workload, from the start of its processes until none is left.

    The run is over when its ranks have finished, its launcher has ended, its ranks disagree on a collective, or its
    time is up. A script's run is also over when a rank fails, whereas a command may catch or restart what fails.
    Where the command runs a test suite, a fault in the ranks of one test is over with that test.
    """

    def __init__(self, job: Job, folder: RunFolder, launch: Launch, stopping: threading.Event, notify: Notify) -> None:
        self._notify = notify
        self._relayed = 0
        self._folder = folder
        self._launch = launch
        self._stopping = stopping
        self._is_command = isinstance(job.workload, Command)
        self._is_observed = job.is_observed
        self._logs = [folder.launcher_log, *map(folder.log, range(job.layout.world_size))]
        self._processes = Processes(folder, launch.host_pid)
        self._journals = JournalWatch(folder.journals)
        self._suites = SuiteWatch(folder, self._processes, self._journals, _GRACE_SECONDS)
        self._faults: list[Finding] = []
        self._next_journal_poll = 0.0
        self._is_stopped = False

    def watch(self, timeout: float) -> Outcome:
        """Wait for the run to end, and say how it did. None of its processes is alive afterwards."""
        try:
            outcome = self._outcome(self._wait(timeout))
        finally:
            if not self._is_command:  # a command is stopped from the top, or its shell would go on to the next line
                self._processes.kill_ranks()
            self._launch.stop()
            self._trim_logs()
        errors = (event for event in self._errors("failed", "exiting") if event.finding)
        error = next((error for error in errors if error.cause != "peer"), None)
        return self._launch.concluded(
            replace(outcome, cause=error.cause, was_saving=error.was_saving) if error else outcome, error
        )

    def _wait(self, timeout: float) -> Finding | None:
        """Returns a finding if the time ran out."""
        started, troubled_since = time.monotonic(), math.inf
        has_begun = self._is_command  # importing the stack does not count against a trainer
        while self._launch.status() is None:
            self._processes.read()
            now = time.monotonic()
            for event in self._processes.events("progress")[self._relayed :]:
                self._notify(Progress("running", event.text))
                self._relayed += 1
            if self._all_finished():
                return None
            if self._has_overrun():
                self._is_stopped = True
                return self._hang()
            if not has_begun and self._processes.ranks:
                started, has_begun = now, True
            troubled_since = min(troubled_since, now) if self._in_trouble() else math.inf
            if troubled_since <= now:
                is_quiet = all(rank.last_event or rank.status is not None for rank in self._processes.ranks)
                if now - troubled_since > _GRACE_SECONDS or (is_quiet and not self._is_command):
                    return None
            elif now - started > (limit := timeout if has_begun else START_SECONDS):
                running = [each for each in self._processes if "finished" not in each.events and each.if_ours()]
                shown = [rank for rank in self._processes.ranks if rank in running] or running
                return timeout_finding(self._folder, shown, limit, self._journals, whole_stacks=self._is_command)
            if self._stopping.wait(_POLL_SECONDS):
                raise Interrupted
            self._trim_logs()
        return None

    def _all_finished(self) -> bool:
        finished = self._processes.events("finished")
        # A rank of a command that has nothing to train ends by itself.
        idle = self._processes.idle_ranks if self._is_command and finished else ()
        ranks = {*(event.rank for event in finished), *idle}
        return bool(finished) and len(ranks) >= max(event.world_size for event in finished)

    def _have_ended(self) -> bool:
        """Whether the ranks that wait to be stopped have all come to the end of their script."""
        return all(event.status == 0 for event in self._processes.events("finished"))

    def _compared(self) -> list[Event]:
        """The events with which the ranks went on from their compared steps, once all have."""
        compared = self._processes.events("compared")
        return compared if compared and len(compared) >= compared[0].world_size else []

    def _has_overrun(self) -> bool:
        """A rank stops by itself when its time is up, but only between steps or in an evaluation."""
        compared, finished = self._compared(), self._processes.events("finished")
        deadlines = [max(each.time + 2 * each.seconds for each in compared) + _LAST_SECONDS] if compared else []
        deadlines += [finished[0].time + _LAST_SECONDS] if deadlines and finished else []
        return time.time() > min(deadlines, default=math.inf)

    def _hang(self) -> Finding | None:
        """Ranks that use no processor time are waiting for something that no journal shows."""
        ranks = [rank for rank in self._processes.ranks if rank.if_ours() and not rank.last_event]
        if self._processes.events("finished") or not ranks or not self._processes.are_idle():
            return None
        finding = timeout_finding(self._folder, ranks, 0, self._journals, whole_stacks=False)
        return replace(finding, message="the run hangs after its first steps: every rank sleeps or waits", kind="hang")

    def _errors(self, *kinds: EventKind) -> list[Event]:
        """What a wrapper has got over before the training is no cause of a failure after it."""
        since = compared[0].time if (compared := self._compared()) else 0.0
        return [event for event in self._processes.events(*kinds) if event.time >= since]

    def _in_trouble(self) -> bool:
        if time.monotonic() > self._next_journal_poll or self._suites.asking():
            self._faults = self._suites.poll()
            if self._compared() and self._processes.events("finished"):  # a rank whose time is up leaves its peers
                self._faults = [fault for fault in self._faults if fault.kind != DEPARTURE]
            self._next_journal_poll = time.monotonic() + _JOURNAL_SECONDS
        if self._faults or self._refusals("unsupported", "misconfigured"):
            return True
        return not self._is_command and any(
            rank.has_vanished or (rank.last_event and rank.last_event.kind != "finished")
            for rank in self._processes.ranks
        )

    def _refusals(self, *kinds: EventKind) -> list[Event]:
        """What was refused to a process that a test started is an error in that test alone."""
        processes = self._processes
        return [event for event in processes.events(*kinds) if processes.by_pid(event.pid).suite in (None, event.pid)]

    def _outcome(self, timed_out: Finding | None) -> Outcome:
        status, processes = self._launch.status(), self._processes
        faults = [timed_out] if timed_out else self._journals.poll(processes.departures)
        processes.read()
        placement = processes.placement_findings()
        last_errors = (event.finding for event in processes.events("failed", "exiting"))
        if placement and any(error and error.check == "placement" for error in last_errors):
            faults = [fault for fault in faults if fault.kind != DEPARTURE]  # that is why the rank left
        unsupported, misconfigured = (self._refusals(kind) for kind in ("unsupported", "misconfigured"))
        # A disagreement makes the backend abort or return garbage, so it explains whatever errors followed.
        failure = next((fault for fault in faults if fault.kind != DEPARTURE), None)
        if failure or unsupported or misconfigured:
            faults = faults if failure else []
        elif self._is_command and (self._all_finished() or self._is_stopped):
            faults = []  # it was samestep that stopped the ranks
        elif self._all_finished() or (self._is_command and status == 0 and not self._is_failure_ignored()):
            failure = next(iter(faults), None)
        else:
            failure = self._first_cause(next(iter(faults), None), status)
        return Outcome(
            failure,
            [*placement, *self._suites.faults, *faults],
            0 if status is None and self._all_finished() and self._have_ended() else status,
            unsupported[0].text if unsupported and not failure else None,
            misconfigured[0].text if misconfigured and not failure else None,
            list(dict.fromkeys(event.text for event in processes.events("changed"))),
            list(dict.fromkeys(event.text for event in processes.events("started"))),
            bool(processes.events("equipped")),
            self._journals.has_ranks,
            bool(processes.events("training")),
            self._launch.imported_at,
            has_compared_steps=bool(self._compared()),
            took_batch=bool(processes.events("fetching")),
            used_gpu=any(event.used_gpu for process in processes for event in process.events.values()),
        )

    def _is_failure_ignored(self) -> bool:
        """Whether a process failed in a checked command, whose wrapper went on and ended with status 0."""
        return self._is_observed and self._is_command and bool(self._errors("failed"))

    def _first_cause(self, departure: Finding | None, status: int | None) -> Finding:
        """Tell the rank at fault from the peers that lost it, and from the launcher that then ended them."""
        processes, ranks = self._processes, self._processes.ranks
        errors = sorted(self._errors("failed"), key=lambda error: error.cause == "peer")
        has_findings = not self._is_observed and processes.placement_findings()  # those of --keep-going, say
        for error in errors:
            if error.cause == "refusal" and not has_findings:
                raise CannotRun(error.text)
            if error.cause in ("port", "machine") and self._is_observed:
                problem = PortTaken if error.cause == "port" else CannotRun
                raise problem(f"cannot run on this machine: {processes.finding_of(error).message}")
            if error.cause != "peer" and any(rank.pid == error.pid for rank in ranks):
                return processes.finding_of(error)
        # A script may catch an error, print it, and exit with a status of its own.
        handled = [each for each in self._errors("exiting") if each.finding and each.cause != "peer"]
        if self._is_observed and self._is_command and status and handled and not departure:
            return processes.finding_of(handled[0])
        if status in _KILLED and self._is_observed:
            raise CannotRun(f"{self._launch.name} was killed (status {status}), perhaps for want of memory")
        leaving = (rank.last_event for rank in ranks)
        if departure and any(event and event.kind != "failed" and event.cause != "peer" for event in leaving):
            return departure
        ended = f"{self._launch.name} ended with status {status}"
        if not ranks and not self._is_command:
            raise CannotRun(f"{ended} before any rank started:\n{tail(self._folder.launcher_log)}")
        dead = [rank for rank in ranks if rank.has_vanished or (rank.status and "failed" not in rank.events)]
        # A launcher terminates the rest once one rank has died.
        dead.sort(key=lambda rank: (rank.status is None, rank.status == -signal.SIGTERM, rank.status in _KILLED))
        if dead and (status is None or dead[0].status is not None):
            message = f"rank {dead[0].rank} {dead[0].describe_status()}"
            if dead[0].status == -signal.SIGKILL and self._is_observed:  # no fault in a process raises this one
                raise CannotRun(f"{message}, perhaps for want of memory")
            return Finding("crash", message, last_line(self._folder, dead[0]), kind=Kind.RANK_DIED)
        if errors and (self._is_command or status is None):
            return processes.finding_of(errors[0])
        if status is None:
            return departure or Finding("crash", "a rank ended without a result", kind=Kind.RANK_DIED)
        return Finding(
            "crash",
            ended,
            kind=f"exit status {status}" if self._is_command else "launcher died",
            error_type="SystemExit",
        )

    def _trim_logs(self) -> None:
        for log in self._logs:
            if log.exists() and log.stat().st_size > MAX_LOG_BYTES:
                with log.open("r+b") as file:
                    file.seek(-MAX_LOG_BYTES // 4, 2)
                    end = file.read(MAX_LOG_BYTES // 4)
                    file.seek(0)
                    file.write(DROPPED + end)
                    file.truncate()


def tail(log: Path, lines: int = 15) -> str:
    return "\n".join(log.read_text(errors="replace").splitlines()[-lines:]) if log.exists() else ""
