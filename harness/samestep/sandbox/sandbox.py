"""The controller's side of a sandbox: choosing its mechanism, setting it up, and finding its processes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
import re
import socket
import subprocess
import sys
import uuid
from collections.abc import Mapping
from pathlib import Path

import psutil

import samestep
from samestep.errors import CannotRun
from samestep.host import janitor
from samestep.host.cache import cache_folder
from samestep.host.process import KeptProcess
from samestep.sandbox import fallback
from samestep.sandbox.plan import Mechanism, Plan, Program

_ENTER = (
    f"import os, sys; sys.path.append({str(Path(samestep.__file__).parents[1])!r}); "
    "from samestep.sandbox import enter; os._exit(enter.main())"
)
_MECHANISMS: dict[str, tuple[Mechanism, ...]] = {"linux": ("namespaces", "landlock"), "darwin": ("seatbelt",)}


class Sandbox:
    """A confined process that waits for its command, and later runs it."""

    def __init__(self, plan: Plan, variables: Mapping[str, str]) -> None:
        """The command's processes can read `variables` from their first ancestor, whatever becomes of their own."""
        self._plan = plan
        plan.files.mkdir(exist_ok=True)
        self._channel, theirs = socket.socketpair()
        with theirs:
            self.process = KeptProcess(
                [sys.executable, "-I", "-S", "-c", _ENTER],
                {**os.environ, **variables},
                stdin=theirs.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        try:
            #: The sockets inside the sandbox that the controller is to serve, by their role.
            self.served = self._set_up()
        except BaseException:
            self.stop()
            raise

    def _set_up(self) -> dict[str, int]:
        self._send(self._plan)
        text, descriptors, _, _ = socket.recv_fds(self._channel, 1 << 16, 3)
        if not descriptors:
            assert self.process.popen.stdout
            reason = json.loads(text) if text else self.process.popen.stdout.read().decode(errors="replace").strip()
            raise SetUpFailed(reason or "its process was killed")
        return dict(zip(json.loads(text), descriptors, strict=True))

    def start(self, program: Program) -> None:
        self._send(program)

    def stop(self) -> None:
        self._channel.close()
        self.process.stop()

    def processes(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            if self.process.status() is None:
                return psutil.Process(self.process.popen.pid).children(recursive=True)
        return []

    def host_pid(self, pid: int) -> int | None:
        """Return this machine's id of the process that knows itself as `pid`, or None if that has ended."""
        if self._plan.mechanism != "namespaces":
            return pid
        depth = len(_ids_of(os.getpid()))
        return next((each.pid for each in self.processes() if _ids_of(each.pid)[depth : depth + 1] == [pid]), None)

    def _send(self, record: Plan | Program) -> None:
        self._channel.sendall(json.dumps(dataclasses.asdict(record)).encode() + b"\n")


class SetUpFailed(CannotRun):
    """The kernel refused a part of the sandbox."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"cannot set up the sandbox: {reason}")
        self.reason = reason


@dataclasses.dataclass(frozen=True)
class Confinement:
    """The best mechanism that this machine allows."""

    mechanism: Mechanism | None
    #: Why each better one does not work.
    obstacles: dict[Mechanism, str] = dataclasses.field(default_factory=dict)
    #: Whether the controller gets to decide on each connection.
    sees_connections: bool = False

    @property
    def gaps(self) -> list[str]:
        """What a command can still do to the world outside."""
        if self.mechanism == "seatbelt":
            return ["connections to this machine's own ports", "any connection, once a host is allowed"]
        if self.mechanism != "landlock":
            return []
        version = fallback.landlock_version()
        return [
            "files in /dev/shm",
            "the modes, owners and times of files",
            *(["truncating a file by its name"] if version < fallback.TRUNCATES else []),
            "UDP" if self.sees_connections else "the network",
            *(["signals to other processes"] if version < fallback.SIGNALS else []),
        ]

    @property
    def description(self) -> str:
        if self.mechanism in (None, "namespaces"):
            return self.mechanism or "none, so `check` needs --unconfined"
        because = f" ({self._reasons})" if self.obstacles else ""
        return f"{self.mechanism}{because}, which cannot confine {'; '.join(self.gaps)}"

    @property
    def why_none(self) -> str:
        return f"this machine has no sandbox in which to run a command safely ({self._reasons or sys.platform})"

    @property
    def _reasons(self) -> str:
        return "; ".join(f"no {name}: {why}" for name, why in self.obstacles.items())


@functools.cache
def confinement() -> Confinement:
    """Try each mechanism. Only a trial tells, since containers and AppArmor refuse at different points."""
    obstacles: dict[Mechanism, str] = {}
    for mechanism in _MECHANISMS.get(sys.platform, ()):
        with janitor.temporary_folder(cache_folder("runs") / f"trial-{uuid.uuid4().hex[:12]}") as scratch:
            try:
                trial = Sandbox(Plan(mechanism, str(scratch), [str(scratch)]), {})
            except SetUpFailed as error:
                obstacles[mechanism] = error.reason
                continue
            trial.stop()
        for descriptor in trial.served.values():
            os.close(descriptor)
        return Confinement(mechanism, obstacles, "connections" in trial.served)
    return Confinement(None, obstacles)


def _ids_of(pid: int) -> list[int]:
    """The ids of a process in each of its nested pid namespaces, outermost first."""
    with contextlib.suppress(OSError, IndexError):
        status = Path(f"/proc/{pid}/status").read_bytes()
        return list(map(int, re.findall(rb"^NSpid:(.*)", status, re.MULTILINE)[0].split()))
    return []
