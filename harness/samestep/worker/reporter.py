"""Telling the supervisor what happens to this process."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

from samestep import credentials
from samestep.records import changes, codec
from samestep.records.events import Event, EventKind
from samestep.records.finding import Finding
from samestep.records.job import RunFolder
from samestep.records.suite import SUITE_VARIABLE
from samestep.virtual.stand_ins.libraries import explain
from samestep.worker.failures import as_own_fault, cause_of, describe_failure, was_saving
from samestep.worker.hooks import around
from samestep.worker.refusals import Misconfigured, Unsupported

_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND


class Reporter:
    """Writes the events of one process, be it a script's rank, a launcher or a part of a command."""

    def __init__(self, folder: RunFolder, *, is_command: bool = False) -> None:
        self._is_command = is_command
        self.folder = folder
        self._sent: set[object] = set()

    def start(self, rank: int | None = None) -> None:
        """Announce the process, or a fork of it, and let the supervisor ask for its stacks."""
        attempt = None if rank is None else os.environ.get("TORCHELASTIC_RESTART_COUNT")
        with contextlib.suppress(OSError):
            stacks = os.open(self.folder.stacks(os.getpid()), _APPEND, 0o600)
            # Programs use SIGUSR1 themselves, and SIGURG does no harm to one that has taken the handler away.
            faulthandler.register(signal.SIGURG, stacks)
            if not faulthandler.is_enabled():
                faulthandler.enable(stacks)
        launch, suite = attempt and f"{os.getppid()}/{attempt}", os.environ.get(SUITE_VARIABLE, "")
        self.send("started", sys.executable, rank=rank, launch=launch, suite=int(suite) if suite.isdecimal() else None)

    def report_changes(self) -> None:
        changes.listeners.append(functools.partial(self.send, "changed"))
        for sentence in changes.noted:
            self.send("changed", sentence)

    def report_children(self) -> None:
        """Pass on the exit status of each child, since a rank that is killed cannot tell its own."""

        def reporting(wait: Callable[..., int | None]) -> Callable[..., int | None]:
            @functools.wraps(wait)
            def wait_and_report(child: subprocess.Popen[bytes], *args: Any, **kwargs: Any) -> int | None:
                if status := wait(child, *args, **kwargs):
                    self.send("reaped", pid=child.pid, status=status)
                return status

            return wait_and_report

        for name in ("poll", "wait"):
            setattr(subprocess.Popen, name, reporting(getattr(subprocess.Popen, name)))

    def failed(self, error: BaseException, finding: Finding | None = None) -> None:
        """Report the exception that ends the process."""
        if isinstance(error, Unsupported | Misconfigured):
            # A command's own settings are not samestep's to judge, so whatever is refused there cannot be run.
            self.send(
                "unsupported" if isinstance(error, Unsupported) or self._is_command else "misconfigured", str(error)
            )
        else:
            error = (self._is_command and as_own_fault(error, innermost_only=True)) or error
            text, finding = explain(error) or str(error), finding or describe_failure(error)
            self.send("failed", text, finding, cause=cause_of(error), was_saving=was_saving(error))

    def finished(self, rank: int, world_size: int, status: int | None = None) -> None:
        """A rank whose script has come to its end gives a `status`."""
        self.send("finished", "had taken its steps", rank=rank, world_size=world_size, status=status)

    def wait_to_be_stopped(self) -> NoReturn:
        """Leaving would close this rank's connections, which a slower peer may still be reading."""
        self.send("exiting", "waits to be stopped")
        while True:
            time.sleep(60)

    def send(self, kind: EventKind, text: str = "", finding: Finding | None = None, **facts: Any) -> None:
        """Append an event, unless this process has sent the same one already."""
        text, finding = credentials.hide(text), credentials.hide_within(finding)
        event = Event(kind, facts.pop("pid", os.getpid()), time.time(), finding, text, used_gpu=_used_gpu(), **facts)
        key = (kind, event.pid, text, finding and finding.location)
        if key not in self._sent:
            self._sent.add(key)
            with contextlib.suppress(OSError):  # the run is over, or this process has changed user
                file = os.open(self.folder.events, _APPEND, 0o600)
                os.write(file, f"{codec.dumps(event)}\n".encode())
                os.close(file)

    def watch_secrets(self) -> None:
        """A wrapper or the script itself may set variables that the controller never sees."""

        def set_variable(original: Callable[..., None], name: bytes, value: bytes) -> None:
            original(name, value)
            self._pass_on(credentials.secrets_in((), {os.fsdecode(name): os.fsdecode(value)}))

        self._pass_on(credentials.secrets_in(sys.orig_argv, os.environ))
        around(os, "putenv", set_variable)

    def _pass_on(self, secrets: list[str]) -> None:
        credentials.learn(secrets)
        for secret in secrets:
            with contextlib.suppress(OSError):  # nobody listens where the output is not kept
                pipe = os.open(self.folder.secrets, os.O_WRONLY | os.O_NONBLOCK)
                os.write(pipe, os.fsencode(f"{secret}\n"))
                os.close(pipe)


def _used_gpu() -> bool:
    # Asking this starts nothing. torch may be absent, or half imported.
    return bool(getattr(sys.modules.get("torch.cuda"), "is_initialized", bool)())
