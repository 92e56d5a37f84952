"""What `run` and `compare` share: running cases with live progress, and reporting on them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import click

from samestep.cli.interim import InterimReport
from samestep.cli.options import (
    Function,
    launch_options,
    page_options,
    report_option,
    selection_options,
    shard_option,
    shared_options_with,
    together,
    write_report,
    write_reports,
)
from samestep.engine.engine import Engine
from samestep.engine.options import Options, stack_choice
from samestep.engine.results import CaseResult, exit_status
from samestep.errors import UsageError
from samestep.launch.capacity import cases_at_once
from samestep.report.json_report import cases_json
from samestep.report.junit import junit_xml
from samestep.report.terminal import Terminal, printable
from samestep.report.text import rerun_command
from samestep.scenario.case import Case
from samestep.scenario.load import load_cases
from samestep.scenario.selection import select, selection_digest, shard_of
from samestep.scenario.vocabulary import DEVICES


def _jobs(context: click.Context, option: click.Parameter, text: str) -> int | None:
    if text == "auto":
        return None
    if not text.isdecimal() or not int(text):
        raise UsageError(f"-j: expected a number from 1, or auto, not {text!r}")
    return int(text)


case_options: Callable[[Function], Function] = together(
    click.argument("files", metavar="[FILE]...", nargs=-1),
    selection_options,
    shard_option,
    click.option(
        "-j",
        "jobs",
        metavar="N|auto",
        default="auto",
        callback=_jobs,
        help="Run this many cases at once. [default: auto]",
    ),
    launch_options,
    shared_options_with((*DEVICES, "both")),
    page_options,
    report_option("junit", "the results as JUnit XML"),
)


@dataclass(frozen=True)
class Call:
    """The values of `case_options`."""

    files: tuple[str, ...]
    expression: str | None
    ids: tuple[str, ...]
    #: None: as many as the machine has room for.
    jobs: int | None
    launcher: str
    no_cache: bool
    requirements: tuple[str, ...]
    as_of: str | None
    python: str | None
    devices: str
    json_file: Path | None
    junit_file: Path | None
    html_file: Path | None = None
    markdown_file: Path | None = None
    shard: tuple[int, int] | None = None

    @property
    def options(self) -> Options:
        choice = stack_choice(self.requirements, self.as_of, self.python)
        return Options(choice, self.devices, self.launcher, use_stored=not self.no_cache)


def run_and_report(call: Call, run_case: Callable[[Engine, Case], CaseResult], command: Sequence[str]) -> NoReturn:
    """`command`: the subcommand and its own options, for the line that reruns a case."""
    options, every_case = call.options, load_cases(call.files)
    cases = select(every_case, call.expression, call.ids)
    selection = selection_digest(cases)
    cases = shard_of(cases, *call.shard) if call.shard else cases
    jobs = call.jobs or cases_at_once(options.devices)
    finished: dict[int, CaseResult] = {}
    reruns: dict[int, str | None] = {}
    terminal = Terminal(len(cases))

    def run_one(index: int) -> None:
        terminal.case_started(cases[index])
        finished[index] = run_case(engine, cases[index])
        terminal.case_finished(finished[index])
        if interim:
            interim.update()

    def rerun(case: Case) -> str | None:
        if id(case) not in reruns:
            reruns[id(case)] = rerun_command(case, every_case, options, command)
        return reruns[id(case)]

    def report_so_far() -> str:
        results = [finished[index] for index in sorted(finished)]
        return cases_json(results, rerun, selected=len(cases), shard=call.shard, selection=selection)

    interim = InterimReport(call.json_file, report_so_far) if call.json_file else None
    if interim:
        interim.update()  # an earlier run's report must not pass for this one's
    try:
        with terminal, Engine(options, terminal.notify) as engine:
            _for_each(run_one, len(cases), jobs, engine.close)
    finally:
        # Also after an interruption: what has finished is worth having.
        results = [finished[index] for index in sorted(finished)]
        if results:
            terminal.summary(results, rerun)
        if call.json_file or call.html_file or call.markdown_file:  # each case's rerun command searches all cases
            write_reports(report_so_far(), call.json_file, call.html_file, call.markdown_file)
        if call.junit_file:
            write_report(call.junit_file, junit_xml(results, rerun))
    if misconfigured := next((result for result in results if result.is_misconfigured), None):
        click.echo(f"error: {misconfigured.case.id}: {printable(misconfigured.reason or '')}", err=True)
    if all(result.status == "skipped" for result in results):
        if call.shard and call.shard[1] > 1:
            sys.exit(0)  # other shards may hold the cases that can run, which their merged report tells
        raise UsageError("nothing ran: every selected case was skipped")
    sys.exit(exit_status(results))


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
