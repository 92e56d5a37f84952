"""The processes of a run's ranks, known by the ids that they wrote down."""

from __future__ import annotations

import contextlib
import re
import signal
import time
from pathlib import Path

import psutil

from samestep.records.job import RunFolder
from samestep.records.source import location

_FRAME = re.compile(r'File "(.+)", line (\d+) in ')
_DUMP_SECONDS = 1.0


class Rank:
    def __init__(self, index: int, folder: RunFolder) -> None:
        self.index = index
        self._folder = folder
        self._process: psutil.Process | None = None
        self._gone = False

    @property
    def done(self) -> bool:
        """It has written its final trace."""
        return self._folder.done(self.index).exists()

    @property
    def started(self) -> bool:
        self._find()
        return self._gone or self._process is not None

    @property
    def alive(self) -> bool:
        self._find()
        if self._process is None:
            return False
        try:
            return self._process.is_running() and self._process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    @property
    def vanished(self) -> bool:
        """It ended without a word."""
        ended = (self.started and not self.alive) or self._folder.exit_status(self.index).exists()
        return ended and not self.done

    def how_it_ended(self) -> str:
        """The fork server notes each rank's status, and the real launchers print it."""
        status = _read(self._folder.exit_status(self.index)).strip()
        if not status and self._process:
            reported = rf"exitcode: (-?\d+)\) local_rank: \d+ \(pid: {self._process.pid}\)|return code = (-?\d+)"
            status = "".join(next(iter(re.findall(reported, _read(self._folder.launcher_log))), ""))
        if not status:
            return "ended without a result"
        if int(status) >= 0:
            return f"exited with status {status} before it finished"
        with contextlib.suppress(ValueError):
            return f"was killed by {signal.Signals(-int(status)).name}"
        return f"was killed by signal {-int(status)}"

    def dump_stack(self) -> None:
        if self._process and self.alive:
            with contextlib.suppress(psutil.Error):
                self._process.send_signal(signal.SIGUSR1)
            deadline = time.monotonic() + _DUMP_SECONDS
            while time.monotonic() < deadline and "worker/rank.py" not in _read(self._folder.stack(self.index)):
                time.sleep(0.02)

    def last_line(self) -> str | None:
        """Where the main thread stood in its last dump, outside torch, samestep and Python's own library."""
        threads = [block for block in _read(self._folder.stack(self.index)).split("\n\n") if _FRAME.search(block)]
        for filename, line in _FRAME.findall(threads[-1]) if threads else ():
            place = location(filename, int(line))
            if not re.search(r"^torch/|^<|/samestep/(worker|virtual)/|/lib/python[\d.]+/", place):
                return place
        return None

    def kill(self) -> None:
        if self._process and self.alive:
            with contextlib.suppress(psutil.Error):
                for process in (*self._process.children(recursive=True), self._process):
                    with contextlib.suppress(psutil.Error):
                        process.kill()
            deadline = time.monotonic() + 5
            while self.alive and time.monotonic() < deadline:
                time.sleep(0.002)

    def _find(self) -> None:
        if self._process is None and not self._gone and (text := _read(self._folder.pid(self.index))).endswith("\n"):
            try:
                self._process = psutil.Process(int(text))
            except psutil.NoSuchProcess:
                self._gone = True


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except FileNotFoundError:
        return ""
