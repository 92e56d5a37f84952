"""What `run` and `compare` share: running cases with live progress, and reporting on them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import click

from samestep.cli.options import (
    Function,
    launch_options,
    report_option,
    selection_options,
    shared_options,
    together,
    write_report,
)
from samestep.engine.engine import Engine
from samestep.engine.options import Options, stack_choice
from samestep.errors import UsageError
from samestep.report.json_report import cases_json
from samestep.report.junit import junit_xml
from samestep.report.terminal import Terminal
from samestep.report.text import rerun_command
from samestep.results import CaseResult, exit_status
from samestep.scenario.case import Case
from samestep.scenario.load import load_cases
from samestep.scenario.selection import select

case_options: Callable[[Function], Function] = together(
    click.argument("files", metavar="[FILE]...", nargs=-1),
    selection_options,
    click.option("-j", "jobs", metavar="N", type=click.IntRange(min=1), default=1, help="Run this many cases at once."),
    launch_options,
    shared_options,
    report_option("junit", "the results as JUnit XML"),
)


@dataclass(frozen=True)
class Call:
    """The values of `case_options`."""

    files: tuple[str, ...]
    expression: str | None
    ids: tuple[str, ...]
    jobs: int
    launcher: str
    no_cache: bool
    requirements: tuple[str, ...]
    as_of: str | None
    python: str | None
    devices: str
    json_file: Path | None
    junit_file: Path | None

    @property
    def options(self) -> Options:
        choice = stack_choice(self.requirements, self.as_of, self.python)
        return Options(choice, self.devices, self.launcher, use_stored=not self.no_cache)


def run_and_report(call: Call, run_case: Callable[[Engine, Case], CaseResult], command: Sequence[str]) -> NoReturn:
    """`command`: the subcommand and its own options, for the line that reruns a case."""
    options, every_case = call.options, load_cases(call.files)
    cases = select(every_case, call.expression, call.ids)
    finished: dict[int, CaseResult] = {}
    terminal = Terminal(len(cases))

    def run_one(index: int) -> None:
        terminal.case_started(cases[index])
        finished[index] = run_case(engine, cases[index])
        terminal.case_finished(finished[index])

    def rerun(case: Case) -> str | None:
        return rerun_command(case, every_case, options, command)

    try:
        with terminal, Engine(options, terminal.notify) as engine:
            _for_each(run_one, len(cases), call.jobs, engine.close)
    finally:
        # Also after an interruption: what has finished is worth having.
        results = [finished[index] for index in sorted(finished)]
        if results:
            terminal.summary(results, rerun)
            if call.json_file:
                write_report(call.json_file, cases_json(results))
            if call.junit_file:
                write_report(call.junit_file, junit_xml(results, rerun))
    status = exit_status(results)
    if status == UsageError.exit_status:
        raise UsageError("nothing ran: every selected case was skipped")
    sys.exit(status)


def _for_each(work: Callable[[int], None], count: int, threads: int, abort: Callable[[], None]) -> None:
    if threads == 1:
        for index in range(count):
            work(index)
        return
    pool = ThreadPoolExecutor(threads)
    try:
        for future in as_completed([pool.submit(work, index) for index in range(count)]):
            future.result()
    except BaseException:
        pool.shutdown(wait=False, cancel_futures=True)
        abort()
        raise
    finally:
        pool.shutdown()
