"""Runs a command and ends everything that it started: `keeper.py LIFELINE_FD COMMAND...`.

The lifeline is a pipe that the controller holds open. It closes however the controller ends, SIGKILL included.
A process group would not do: torchrun puts each worker in a session of its own.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_GRACE_SECONDS = 2.0
_LOOK_SECONDS = 0.2


def end_processes(processes: list[psutil.Process]) -> None:
    """Ask the processes to terminate, and kill those that do not."""
    for stop in (psutil.Process.terminate, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                stop(process)
        _, processes = psutil.wait_procs(processes, timeout=_GRACE_SECONDS)


class _Descendants:
    """The keeper's descendants. Only Linux lets it adopt those whose parent has ended, so elsewhere it takes notes."""

    def __init__(self) -> None:
        self._seen: set[psutil.Process] = set()
        self.adopts_orphans = sys.platform == "linux"
        if self.adopts_orphans:
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)

    def look(self) -> list[psutil.Process]:
        keeper = psutil.Process()
        found = set(keeper.children(recursive=True))
        if not self.adopts_orphans:
            # A process knows its start time, so one whose id has passed to a stranger is not running.
            for orphan in {*filter(psutil.Process.is_running, self._seen), *_in_our_session()} - found - {keeper}:
                with contextlib.suppress(psutil.Error):
                    found.update([orphan, *orphan.children(recursive=True)])
        self._seen = found
        return list(found)

    def end(self) -> None:
        for _ in range(3):  # one of them may be forking
            end_processes(self.look())


def _in_our_session() -> Iterator[psutil.Process]:
    """The keeper leads a session, which only its descendants can be in."""
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if pid and os.getsid(pid) == os.getpid():
                yield psutil.Process(pid)


def _keep(lifeline: int, command: list[str]) -> int:
    descendants = _Descendants()
    over = threading.Event()
    statuses: list[int] = []
    signal.signal(signal.SIGTERM, lambda *_: over.set())
    try:
        child = subprocess.Popen(command)
    except OSError as error:
        print(f"cannot start {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    # Only the command should hold these, so that whoever is at the other end sees it close them.
    os.dup2(os.open(os.devnull, os.O_RDWR), 0)
    os.dup2(0, 1)

    def watch_command() -> None:
        with contextlib.suppress(ChildProcessError):
            while not statuses:
                pid, status = os.wait()
                if pid == child.pid:
                    statuses.append(os.waitstatus_to_exitcode(status))
        over.set()

    def watch_controller() -> None:
        os.read(lifeline, 1)
        over.set()

    for watch in (watch_command, watch_controller):
        threading.Thread(target=watch, daemon=True).start()
    while not over.wait(None if descendants.adopts_orphans else _LOOK_SECONDS):
        descendants.look()
    descendants.end()
    status = statuses[0] if statuses else -signal.SIGTERM
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    os._exit(_keep(int(sys.argv[1]), sys.argv[2:]))
