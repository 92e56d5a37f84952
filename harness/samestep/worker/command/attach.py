"""One Python process of a program under `samestep exec`: it gets the devices with torch, and reports how it ends."""

from __future__ import annotations

import atexit
import dataclasses
import faulthandler
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from samestep import virtual
from samestep.records import codec
from samestep.records.finding import Finding
from samestep.records.program import EVENTS_SUFFIX, INSTRUCTIONS_VARIABLE, STACKS_SUFFIX, Event, Instructions
from samestep.records.trace import Trace
from samestep.virtual.core import patching, sites, violations
from samestep.virtual.stand_ins import libraries
from samestep.worker import devices
from samestep.worker.failures import describe_failure


class _Reporter:
    def __init__(self, instructions: Instructions) -> None:
        self._instructions = instructions
        self._folder = Path(instructions.folder)
        self._sent: set[tuple[str, str, str | None]] = set()

    def register(self, *, forked: bool) -> None:
        self._sent.clear()
        rank = os.environ.get("RANK", "")
        # A fork, such as a DataLoader's worker, inherits RANK without being that rank.
        if rank.isdecimal() and not forked:
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
            self._send(Event("started", rank=int(rank), launch=attempt and f"{os.getppid()}/{attempt}"))
        else:
            self._send(Event("started"))
        stacks = self._open(STACKS_SUFFIX)
        if stacks is not None:
            # Programs use SIGUSR1 themselves, and SIGURG does no harm to one that has taken the handler away.
            faulthandler.register(signal.SIGURG, stacks)

    def equip(self, torch: ModuleType) -> None:
        from samestep.virtual.distributed import journal

        devices.prepare(self._instructions.devices, self._instructions.gpus)
        violations.keep_going = self._instructions.keep_going
        violations.listeners.append(self._rule_broken)
        journal.start(self._folder)

    def _rule_broken(self, finding: Finding, error: Exception) -> None:
        self._send(Event("violation" if self._instructions.keep_going else "raised", finding, str(error)))

    def failed(self, error: BaseException, kind: str = "failed") -> None:
        if error.__traceback__ is not None and isinstance(error, Exception):
            failure = describe_failure(error, Trace(0, []), {})
            finding = virtual.finding_for(error) or dataclasses.replace(failure.finding, rank=None)
            if kind == "failed" or finding.check == "placement":
                self._send(Event(kind, finding, str(error), failure.lost_peer))

    def exiting(self, name: str, status: object) -> None:
        text = f"called {name}({'' if status is None else repr(status)})"
        if "torch" in sys.modules:
            site = sites.caller()
            handled = sys.exc_info()[1]
            cause = f" after {type(handled).__name__}: {str(handled)[:200]}" if isinstance(handled, Exception) else ""
            event = Event("exiting", text=f"{text} at {sites.site_location(site)}{cause}")
            if isinstance(handled, Exception) and handled.__traceback__ is not None:
                failure = describe_failure(handled, Trace(0, []), {})
                event = dataclasses.replace(event, finding=failure.finding, lost_peer=failure.lost_peer)
            self._send(event)

    def at_exit(self) -> None:
        # Libraries replace `sys.excepthook`, but Python notes the last uncaught exception whichever hook ran.
        error = getattr(sys, "last_value", None)
        # The prompt and pytest note ones that they caught, too.
        if error is not None and not hasattr(sys, "ps1") and "pytest" not in sys.modules:
            self.failed(error)
        self._send(Event("exiting", text="ran to its end"))

    def _send(self, event: Event) -> None:
        key = (event.kind, event.text, event.finding.location if event.finding else None)
        file = None if key in self._sent else self._open(EVENTS_SUFFIX)
        if file is not None:
            self._sent.add(key)
            os.write(file, f"{codec.dumps(event)}\n".encode())
            os.close(file)

    def _open(self, suffix: str) -> int | None:
        try:
            return os.open(self._folder / f"{os.getpid()}{suffix}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        except OSError:
            return None  # the run is over, or this process has changed user


def _watch_endings(reporter: _Reporter) -> None:
    main_hook, thread_hook = sys.excepthook, threading.excepthook

    def on_uncaught(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        main_hook(kind, error, traceback)
        if explanation := libraries.explain(error):
            print(explanation, file=sys.stderr)
        if not hasattr(sys, "ps1"):
            reporter.failed(error)

    def on_uncaught_in_thread(arguments: threading.ExceptHookArgs) -> None:
        thread_hook(arguments)
        if arguments.exc_value is not None:
            reporter.failed(arguments.exc_value, "violation")

    def noting(name: str, leave: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(leave)
        def note_and_leave(*status: Any) -> Any:
            reporter.exiting(name, status[0] if status else None)
            return leave(*status)

        return note_and_leave

    sys.excepthook, threading.excepthook = on_uncaught, on_uncaught_in_thread
    sys.exit, os._exit = noting("sys.exit", sys.exit), noting("os._exit", os._exit)
    atexit.register(reporter.at_exit)
    patching.after_import("multiprocessing.process", functools.partial(_watch_child_processes, reporter))


def _watch_child_processes(reporter: _Reporter, module: ModuleType) -> None:
    """multiprocessing prints what its child did not catch, and calls no hook."""
    bootstrap = module.BaseProcess._bootstrap

    def bootstrap_and_report(process: Any, *args: Any, **kwargs: Any) -> Any:
        run = process.run

        def run_and_report() -> None:
            try:
                run()
            except Exception as error:
                reporter.failed(error)
                raise
            reporter.at_exit()

        process.run = run_and_report
        return bootstrap(process, *args, **kwargs)

    module.BaseProcess._bootstrap = bootstrap_and_report


def attach() -> None:
    if INSTRUCTIONS_VARIABLE not in os.environ:
        return
    instructions = codec.loads(Instructions, os.environ[INSTRUCTIONS_VARIABLE])
    reporter = _Reporter(instructions)
    reporter.register(forked=False)
    os.register_at_fork(after_in_child=functools.partial(reporter.register, forked=True))
    _watch_endings(reporter)
    if instructions.devices == "virtual":
        libraries.prepare()
    patching.after_import("torch", reporter.equip)
