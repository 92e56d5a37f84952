"""The default launcher: ranks are forked from a server that has imported the stack."""

from __future__ import annotations

import json
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from samestep.errors import CannotRun
from samestep.host.cache import cache_folder
from samestep.host.process import KeptProcess
from samestep.launch.environment import environment_state, worker_environment
from samestep.launch.launcher import START_SECONDS, Launch, run_environment
from samestep.progress import Notify, Progress
from samestep.records.job import Job, RunFolder
from samestep.records.layout import Layout
from samestep.stacks.stack import Stack

#: The number of idle fork servers to keep. Each holds about half a gigabyte.
_IDLE_SERVERS = 3


class _Server:
    def __init__(self, stack: Stack, devices: str) -> None:
        self.users = 0
        self.imported_at = time.time()
        self._stack = stack
        self._lock = threading.Lock()
        self._ready = False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed in `stop`
        self.process = KeptProcess(
            [str(stack.python), "-m", "samestep.worker.server", devices],
            worker_environment(stack, devices),
            cwd=cache_folder("imports"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
        )

    def fork(self, job: Job, folder: RunFolder, gpus: Sequence[str]) -> None:
        shared = run_environment(job.layout, folder, gpus)
        ranks = [{**shared, **_rank_variables(rank, job.layout)} for rank in range(job.layout.world_size)]
        request = json.dumps({"folder": str(folder.path), "environments": ranks})
        pipes = self.process.popen
        assert pipes.stdin and pipes.stdout
        with self._lock:
            if not self._ready:
                watchdog = threading.Timer(START_SECONDS, pipes.terminate)
                watchdog.daemon = True
                watchdog.start()
                self._ready = pipes.stdout.readline() == b"ready\n"
                watchdog.cancel()
            if not self._ready:
                raise CannotRun(f"the fork server of {self._stack.description} did not start:\n{self._log_tail()}")
            try:
                pipes.stdin.write(f"{request}\n".encode())
                pipes.stdin.flush()
            except BrokenPipeError:
                return  # the supervisor finds it dead, and says so

    def stop(self) -> None:
        self.process.stop()
        self._log.close()

    def _log_tail(self) -> str:
        self._log.seek(0)
        return "\n".join(self._log.read().decode(errors="replace").splitlines()[-15:])


class _WarmLaunch(Launch):
    def __init__(self, server: _Server, lock: threading.Lock) -> None:
        self.name = "the fork server"
        self.imported_at = server.imported_at
        self._server = server
        self._lock = lock

    def status(self) -> int | None:
        return self._server.process.status()

    def stop(self) -> None:
        with self._lock:
            self._server.users -= 1


class WarmLauncher:
    """Keeps a fork server for each stack in use, and a few idle ones, until it is closed."""

    def __init__(self, notify: Notify) -> None:
        self._notify = notify
        #: The fork servers, the least recently used first.
        self._servers: dict[tuple[Path, str, str], _Server] = {}
        self._lock = threading.Lock()

    def start(self, stack: Stack, job: Job, folder: RunFolder, gpus: Sequence[str]) -> Launch:
        server = self._server(stack, job.layout.devices)
        launch = _WarmLaunch(server, self._lock)
        try:
            server.fork(job, folder, gpus)
        except BaseException:
            launch.stop()
            raise
        return launch

    def close(self) -> None:
        with self._lock:
            while self._servers:
                self._servers.popitem()[1].stop()

    def _server(self, stack: Stack, devices: str) -> _Server:
        key = (stack.python, devices, environment_state())
        with self._lock:
            server = self._servers.pop(key, None)
            if server and server.process.status() is not None:
                server.stop()
                server = None
            if server is None:
                idle = [name for name, other in self._servers.items() if not other.users]
                for name in idle[: 1 - _IDLE_SERVERS]:
                    self._servers.pop(name).stop()
                self._notify(Progress("detail", f"importing {stack.description}"))
                server = _Server(stack, devices)
            self._servers[key] = server
            server.users += 1
            return server


def _rank_variables(rank: int, layout: Layout) -> dict[str, str]:
    """Return the variables that torchrun would set for a rank. The fork server adds the port."""
    if not layout.mode.distributed:
        return {}
    ranks = layout.world_size
    places = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    return {"MASTER_ADDR": "127.0.0.1", **{name: str(value) for name, value in places.items()}}
