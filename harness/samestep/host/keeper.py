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

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_GRACE_SECONDS = 2.0


def end_processes(processes: list[psutil.Process]) -> None:
    """Ask the processes to terminate, and kill those that do not."""
    for stop in (psutil.Process.terminate, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                stop(process)
        _, processes = psutil.wait_procs(processes, timeout=_GRACE_SECONDS)


def _end_descendants() -> None:
    for _ in range(3):  # one of them may be forking
        end_processes(psutil.Process().children(recursive=True))


def _keep(lifeline: int, command: list[str]) -> int:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans stay our descendants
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
    over.wait()
    _end_descendants()
    status = statuses[0] if statuses else -signal.SIGTERM
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    os._exit(_keep(int(sys.argv[1]), sys.argv[2:]))
