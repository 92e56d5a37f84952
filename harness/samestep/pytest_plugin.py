"""The pytest front. pytest loads it for every project on the machine, so the rest is imported only when needed."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from samestep import pytest_suites
from samestep.errors import NoSuitablePython, UsageError
from samestep.records.layout import MODES
from samestep.scenario import vocabulary

if TYPE_CHECKING:
    from samestep.engine.options import Options
    from samestep.engine.results import CaseResult
    from samestep.engine.session import Session
    from samestep.progress import Progress
    from samestep.scenario.case import Case

_SESSION = pytest.StashKey["Session"]()
_MARKED_SETTINGS: dict[str, Collection[str]] = {
    "trainer": vocabulary.TRAINERS,
    "parallelism": MODES,
    "quantization": vocabulary.QUANTIZATIONS,
    "adapter": vocabulary.ADAPTERS,
    "precision": vocabulary.PRECISIONS,
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("samestep")
    group.addoption("--samestep-gpus", type=pytest_suites.gpu_count, metavar="N", help="give the whole suite N GPUs")
    group.addoption(
        "--samestep-gpu-memory", type=pytest_suites.gpu_size, metavar="SIZE", help="the memory of each, such as 8GiB"
    )
    group.addoption("--samestep-with", action="append", default=[], metavar="REQ", help="a pin, URL, checkout or file")
    group.addoption("--samestep-as-of", metavar="DATE", help="resolve the other packages as of this day")
    group.addoption("--samestep-python", metavar="PATH", help="test an existing environment as it is")
    group.addoption("--samestep-devices", choices=vocabulary.DEVICES, default="auto")
    group.addoption("--samestep-launcher", choices=vocabulary.LAUNCHERS, default="warm")
    group.addoption("--samestep-no-cache", action="store_true", help="ignore stored results")
    group.addoption("--samestep-unconfined", action="store_true", help="run checked commands without a sandbox")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    option = early_config.known_args_namespace
    if pytest_suites.needs_supervising(option):
        early_config.pluginmanager.register(pytest_suites.SupervisingPlugin(option, _options(option)))
        # The suite's own files and options are for the process that runs its tests.
        option.noconftest = True
        args.clear()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "samestep: a case of a samestep scenario")
    for setting, values in _MARKED_SETTINGS.items():
        for value in values:
            if value != "none":
                config.addinivalue_line("markers", f"{_marker(value)}: a samestep case with {setting} {value}")
    if any(config.getoption(f"samestep_{name}") for name in ("with", "as_of", "python")):
        _options(config.option)  # a wrong option should stop the session, not fail each case


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    """Each case has several processes. A session with other tests in it keeps xdist's own count."""
    files = [Path(argument.partition("::")[0]) for argument in config.args]
    if not files or any(file.suffix.lower() not in vocabulary.SUFFIXES for file in files):
        return None
    from samestep.launch.capacity import cases_at_once

    return cases_at_once(config.getoption("samestep_devices"))


def pytest_unconfigure(config: pytest.Config) -> None:
    if _SESSION in config.stash:
        config.stash[_SESSION].close()


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> ScenarioFile | None:
    if file_path.suffix.lower() not in vocabulary.SUFFIXES:
        return None
    from samestep.scenario.recognize import looks_like_scenario

    if not looks_like_scenario(file_path, named=parent.session.isinitpath(file_path)):
        return None
    return ScenarioFile.from_parent(parent, path=file_path)


class ScenarioFile(pytest.File):
    def collect(self) -> Iterator[CaseItem]:
        from samestep.scenario.load import load_scenario

        warnings: list[str] = []
        try:
            cases = load_scenario(self.path, warnings.append)
        except UsageError as error:
            raise self.CollectError(str(error)) from None
        for case in cases:
            item = CaseItem.from_parent(self, name=case.id, case=case, siblings=cases)
            # As notes, because a project that turns warnings into errors would otherwise lose the whole file.
            item.user_properties += [("note", f"warning: {text}") for text in warnings]
            yield item


class CaseItem(pytest.Item):
    def __init__(self, *, case: Case, siblings: list[Case], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.case = case
        self._siblings = siblings
        self.add_marker(_mark("samestep"))
        for setting, values in () if case.settings.command else _MARKED_SETTINGS.items():
            if (value := getattr(case.settings, setting)) in values and value != "none":
                self.add_marker(_mark(_marker(value)))

    def setup(self) -> None:
        """Runs the case. A case that cannot run fails here, which pytest counts as an error."""
        from samestep.report.junit import properties_of

        try:
            self.result = _session(self.config).run_case(self.case)
        except UsageError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        except NoSuitablePython as error:
            self.session.shouldstop = "no stack can be built"
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        self.user_properties += properties_of(self.result)
        self.user_properties += [("note", note) for note in self.result.notes]
        self.user_properties += [("cached", self.result.cached)]
        if self.result.status in ("error", "inconclusive"):
            pytest.fail(self._description(), pytrace=False)

    def runtest(self) -> None:
        if self.result.status == "skipped":
            pytest.skip(self.result.reason or "")
        if self.result.status == "xfailed":
            pytest.xfail(self.result.reason or "")
        if not self.result.as_expected:
            pytest.fail(self._description(), pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name

    def _description(self) -> str:
        from samestep.report.text import describe_result, rerun_command

        return describe_result(self.result, rerun_command(self.case, self._siblings, _options(self.config.option)))


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    """Says on which devices and stacks the cases ran. Read from the reports, which xdist workers send back."""
    reports = [report for group in terminalreporter.stats.values() for report in group]
    properties = [item for r in reports if "samestep" in getattr(r, "keywords", ()) for item in r.user_properties]
    if devices := sorted({value for name, value in properties if name == "devices" and value}):
        terminalreporter.write_line(f"samestep: cases ran on {' and '.join(devices)} devices")
    if cached := len(
        {report.nodeid for report in reports if ("cached", True) in getattr(report, "user_properties", ())}
    ):
        terminalreporter.write_line(f"samestep: {cached} cached; --samestep-no-cache runs them again")
    for note in sorted({value for name, value in properties if name == "note"}):
        terminalreporter.write_line(f"samestep: {note}")


class Runner:
    """The `samestep` fixture."""

    def __init__(self, session: Session, folder: Path) -> None:
        self._session = session
        self._folder = folder

    def run(self, **settings: Any) -> CaseResult:
        """Run one case. Takes a scenario's settings; relative paths start beside the test file."""
        from samestep.scenario.load import make_case

        return self._session.run_case(make_case(settings, self._folder))

    def check(self, **settings: Any) -> CaseResult:
        """Run one case, and fail the test unless it passes."""
        from samestep.report.text import describe_result

        result = self.run(**settings)
        if result.status != "passed":
            pytest.fail(describe_result(result, None), pytrace=False)
        return result


@pytest.fixture(name="samestep")
def runner(request: pytest.FixtureRequest) -> Runner:
    """Runs samestep cases from Python: `samestep.run(trainer="dpo", parallelism="fsdp2")`."""
    return Runner(_session(request.config), request.path.parent)


def _marker(value: str) -> str:
    return value.replace("-", "_")


@functools.cache
def _mark(name: str) -> pytest.MarkDecorator:
    decorator: pytest.MarkDecorator = getattr(pytest.mark, name)
    return decorator


def _options(option: argparse.Namespace) -> Options:
    from samestep.engine.options import Options, stack_choice

    try:
        stack = stack_choice(option.samestep_with, option.samestep_as_of, option.samestep_python)
    except UsageError as error:
        raise pytest.UsageError(str(error).replace("--", "--samestep-")) from None
    how = option.samestep_devices, option.samestep_launcher
    return Options(stack, *how, use_stored=not option.samestep_no_cache, unconfined=option.samestep_unconfined)


def _session(config: pytest.Config) -> Session:
    if _SESSION not in config.stash:
        from samestep.engine.session import Session

        name = getattr(config, "workerinput", {}).get("testrunuid") or uuid.uuid4().hex
        config.stash[_SESSION] = Session(_options(config.option), functools.partial(_show_progress, config), name)
    return config.stash[_SESSION]


def _show_progress(config: pytest.Config, progress: Progress) -> None:
    """Building a stack takes a while, so it is shown past pytest's capture. xdist workers have only standard error."""
    if progress.activity not in ("building", "waiting"):
        return
    capture = config.pluginmanager.getplugin("capturemanager")
    with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
        os.write(2, f"\nsamestep: {progress.text}\n".encode())
