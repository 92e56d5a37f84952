"""The pytest plugin of a command's own test suite. It turns what the supervisor has found into failures of tests."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Generator, Sequence
from pathlib import Path
from time import sleep  # bound now, since tests replace `time.sleep`
from typing import Any

import pytest

from samestep import virtual
from samestep.records import codec
from samestep.records.finding import Finding
from samestep.records.job import RUN_FOLDER_VARIABLE, Job, RunFolder
from samestep.records.suite import INTERRUPT, SUITE_VARIABLE, Remark, question_file, remarks_file
from samestep.worker.reporter import Reporter

#: pytest imports the modules that this variable lists as plugins.
_PLUGINS_VARIABLE = "PYTEST_PLUGINS"
_POLL_SECONDS = 0.005


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    # A child that is started with another PYTHONPATH could not import this module. Any other names it for itself.
    others = [name for name in os.environ.pop(_PLUGINS_VARIABLE, "").split(",") if name not in ("", __name__)]
    os.environ.update({_PLUGINS_VARIABLE: ",".join(others)} if others else {})
    if not pluginmanager.has_plugin("samestep") and not pluginmanager.has_plugin("samestep.pytest_plugin"):
        # A stack lacks the plugin that took these options, but they are still among the arguments.
        group = parser.getgroup("samestep")
        for name in ("gpus", "gpu-memory", "with", "as-of", "python", "devices", "launcher"):
            group.addoption(f"--samestep-{name}", help="has no effect under samestep exec")
        group.addoption("--samestep-no-cache", action="store_true", help="has no effect under samestep exec")


def pytest_configure(config: pytest.Config) -> None:
    folder = RunFolder(Path(os.environ.get(RUN_FOLDER_VARIABLE, os.devnull)))
    if folder.job.exists():
        config.pluginmanager.register(Suite(folder), "samestep-suite")


class Suite:
    """Lives as long as a session of pytest, or of one xdist worker, and asks the supervisor after each phase of a test.

    It asks only if some process has started or entered a collective since the last time, so other tests do not wait.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._layout = codec.read(Job, folder.job).layout
        self._pid = os.getpid()
        self._is_in_test = False
        self._remarks_read = 0
        # Where a launcher has started pytest once for each rank, no test can go on without its peers.
        self._has_own_ranks = os.environ.get("WORLD_SIZE", "1") == "1"
        if self._has_own_ranks:
            os.environ[SUITE_VARIABLE] = str(self._pid)
            Reporter(folder).send("testing")
            with contextlib.suppress(ValueError):  # only the main thread can be interrupted
                signal.signal(INTERRUPT, self._interrupt)
        self._activity = self._measure_activity()

    def pytest_report_header(self) -> str:
        gpus, kind = self._layout.gpus, "virtual" if self._layout.devices == "virtual" else "real"
        return f"samestep: {gpus} {kind} GPU{'s' if gpus > 1 else ''}"

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None, Any, None]:
        self._is_in_test = True
        yield
        self._is_in_test = False

    pytest_runtest_setup = pytest_runtest_teardown = pytest_runtest_call

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
        remarks = self._ask()
        faults = [remark.finding for remark in remarks if remark.fails_test]
        if faults:
            # Any error of the test's own follows from the fault. pytest applies `xfail` to this one as to any other.
            call.excinfo = _failure(faults)
        ours = call.excinfo if faults else None
        report = (yield).get_result()
        if report.failed and call.excinfo is not ours:  # unittest's errors are put in only as the report is made
            own = virtual.finding_for(call.excinfo.value) if call.excinfo else None
            quoted = (remark.finding for remark in remarks if not remark.quote or remark.quote in report.longreprtext)
            _explain(report, [*([own] if own else []), *quoted])

    def _ask(self) -> list[Remark]:
        """Return the remarks that are new, once the supervisor has read all that the processes have written."""
        if not self._has_own_ranks or os.getpid() != self._pid:
            return []
        activity = self._measure_activity()
        if activity != self._activity:
            self._activity, question = activity, question_file(self._folder, self._pid)
            with contextlib.suppress(OSError):  # the run is over
                question.touch()
                while question.exists():
                    sleep(_POLL_SECONDS)
        remarks = self._unread_remarks()
        self._remarks_read += len(remarks)
        return remarks

    def _measure_activity(self) -> list[int]:
        """Return the sizes of the files to which the run's processes append."""
        sizes = []
        for file in (self._folder.events, *self._folder.journals.glob("*")):
            with contextlib.suppress(OSError):  # the supervisor removes the journals of a world that has ended
                sizes.append(file.stat().st_size)
        return sizes

    def _unread_remarks(self) -> list[Remark]:
        file = remarks_file(self._folder, self._pid)
        whole_lines = file.read_text(encoding="utf-8").split("\n")[:-1] if file.exists() else []
        return [codec.loads(Remark, line) for line in whole_lines[self._remarks_read :]]

    def _interrupt(self, *signal_and_frame: object) -> None:
        if self._is_in_test and os.getpid() == self._pid and any(each.fails_test for each in self._unread_remarks()):
            pytest.fail("samestep has ended the ranks that this test waits for", pytrace=False)


def _failure(faults: Sequence[Finding]) -> pytest.ExceptionInfo[BaseException]:
    try:
        pytest.fail(_describe(faults), pytrace=False)
    except pytest.fail.Exception:
        return pytest.ExceptionInfo.from_current()


def _explain(report: pytest.TestReport, findings: Sequence[Finding]) -> None:
    """Add the findings to the failure's own text, which is what JUnit files and xdist carry."""
    if not findings:
        return
    if add_section := getattr(report.longrepr, "addsection", None):
        add_section("samestep", _describe(findings))
    else:
        report.sections.append(("samestep", _describe(findings)))


def _describe(findings: Sequence[Finding]) -> str:
    """Describe each finding once, however many ranks met it."""
    distinct = {(finding.signature, finding.location): finding for finding in reversed(findings)}
    lines = []
    for finding in reversed(distinct.values()):
        at = [("at", f"{finding.location}   {finding.source or ''}".rstrip())] if finding.location else []
        lines += [finding.headline, *(f"  {label:<7} {text}" for label, text in (*at, *finding.details))]
    return "\n".join(lines)
