"""What every Python process of a command does as it starts: it gets the devices with torch, and reports how it ends."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from samestep.credentials import hide
from samestep.records import codec
from samestep.records.finding import Finding
from samestep.records.job import RUN_FOLDER_VARIABLE, Job, RunFolder
from samestep.virtual.core import patching, sites, violations
from samestep.virtual.stand_ins import libraries
from samestep.worker import confined, devices
from samestep.worker.compat import vllm_clients
from samestep.worker.failures import cause_of, describe_failure
from samestep.worker.reporter import Reporter
from samestep.worker.vllm import package as vllm

#: Told whether the process is ending without an error. Under `check`, they may keep it from ending.
_before_exit: list[Callable[[bool], None]] = []
_exit_statuses: list[object] = []


def _equip(reporter: Reporter, job: Job, torch: ModuleType) -> None:
    from samestep.virtual.distributed import journal

    def report_broken_rule(finding: Finding, error: Exception) -> None:
        reporter.send("violation" if job.command.keep_going else "raised", str(error), finding)

    devices.prepare(job.layout)
    violations.keep_going = job.command.keep_going
    violations.listeners.append(report_broken_rule)
    journal.start(reporter.folder.journals)
    reporter.send("equipped")


def _report_exit(reporter: Reporter, name: str, status: object) -> None:
    _exit_statuses.append(status)
    if name == "os._exit":
        _prepare_exit(is_clean=not status)
    handled = sys.exc_info()[1]
    if status and handled and libraries.explain(handled):
        reporter.failed(handled)
    if "torch" not in sys.modules:
        return
    text = f"called {name}({'' if status is None else repr(status)}) at {sites.site_location(sites.caller())}"
    if isinstance(handled, Exception):
        text += f" after {type(handled).__name__}: {hide(str(handled))[:200]}"
        reporter.send("exiting", text, describe_failure(handled), cause=cause_of(handled))
    else:
        reporter.send("exiting", text)


def _report_end(reporter: Reporter) -> None:
    # Libraries replace `sys.excepthook`, but Python notes the last uncaught exception whichever hook ran.
    error = getattr(sys, "last_value", None)
    # The prompt and pytest note ones that they caught, too.
    if isinstance(error, Exception) and not hasattr(sys, "ps1") and "pytest" not in sys.modules:
        reporter.failed(error)
    is_clean = error is None and not any(_exit_statuses[-1:])
    _prepare_exit(is_clean=is_clean)
    reporter.send("exiting", "ran to its end", status=int(not is_clean))


def _prepare_exit(*, is_clean: bool) -> None:
    for prepare in _before_exit:
        prepare(is_clean)


def _watch_exits(reporter: Reporter) -> None:
    main_hook, thread_hook = sys.excepthook, threading.excepthook

    def on_uncaught(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        main_hook(kind, error, traceback)
        if isinstance(error, Exception) and not hasattr(sys, "ps1"):
            reporter.failed(error)

    def on_uncaught_in_thread(arguments: threading.ExceptHookArgs) -> None:
        thread_hook(arguments)
        if arguments.exc_value and (finding := describe_failure(arguments.exc_value)).check == "placement":
            reporter.send("violation", str(arguments.exc_value), finding)

    def noting(name: str, leave: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(leave)
        def note_and_leave(*status: Any) -> Any:
            _report_exit(reporter, name, status[0] if status else None)
            return leave(*status)

        return note_and_leave

    sys.excepthook, threading.excepthook = on_uncaught, on_uncaught_in_thread
    sys.exit, os._exit = noting("sys.exit", sys.exit), noting("os._exit", os._exit)
    atexit.register(_report_end, reporter)
    patching.after_import("multiprocessing.process", functools.partial(_watch_child_processes, reporter))


def _watch_child_processes(reporter: Reporter, module: ModuleType) -> None:
    """multiprocessing prints what its child did not catch, and calls no hook."""
    bootstrap = module.BaseProcess._bootstrap

    def bootstrap_and_report(process: Any, *args: Any, **kwargs: Any) -> Any:
        run = process.run

        def run_and_report() -> None:
            try:
                run()
            except Exception as error:
                reporter.failed(error)
                _prepare_exit(is_clean=False)
                raise
            _report_end(reporter)

        process.run = run_and_report
        return bootstrap(process, *args, **kwargs)

    module.BaseProcess._bootstrap = bootstrap_and_report


def _name_suite_plugin(pytest: ModuleType) -> None:
    """pytest imports the plugin itself, and only if this process goes on to run tests."""
    plugins = [os.environ.get("PYTEST_PLUGINS"), "samestep.worker.suite"]
    os.environ["PYTEST_PLUGINS"] = ",".join(filter(None, plugins))


def attach() -> None:
    folder = RunFolder(Path(os.environ[RUN_FOLDER_VARIABLE]))
    job, reporter = codec.read(Job, folder.job), Reporter(folder, is_command=True)
    if job.is_observed:
        confined.settle_in(job, folder)
    rank = os.environ.get("RANK", "")
    reporter.watch_secrets()
    reporter.start(int(rank) if rank.isdecimal() else None)
    # A fork, such as a DataLoader's worker, inherits RANK without being that rank.
    os.register_at_fork(after_in_child=reporter.start)
    reporter.report_changes()
    reporter.report_children()
    _watch_exits(reporter)
    if job.layout.devices == "virtual":
        libraries.prepare()
    else:
        libraries.prepare_real_gpus()
    vllm.provide(hides_installed=job.layout.devices == "virtual" or (job.is_observed and not job.command.full_size))
    vllm_clients.note_server(folder.scratch)
    equip: list[Callable[[ModuleType], None]] = [functools.partial(_equip, reporter, job)]
    if job.is_observed:
        from samestep.worker.checking import Checking  # an unaltered command needs none of it

        checking = Checking(job, reporter)
        equip.append(checking.equip)
        _before_exit.append(checking.before_exit)
    else:
        patching.after_import("pytest", _name_suite_plugin)
    for step in equip:
        patching.after_import("torch", step)
