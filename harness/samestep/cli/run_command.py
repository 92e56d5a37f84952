"""`samestep run`."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import click

from samestep.cli.options import launch_options, report_option, selection_options, shared_options, write_report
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


@click.command("run")
@click.argument("files", metavar="[FILE]...", nargs=-1)
@selection_options
@click.option("-j", "jobs", metavar="N", type=click.IntRange(min=1), default=1, help="Run this many cases at once.")
@launch_options
@shared_options
@report_option("junit", "the results as JUnit XML")
def command(
    files: tuple[str, ...],
    expression: str | None,
    ids: tuple[str, ...],
    jobs: int,
    launcher: str,
    no_cache: bool,
    requirements: tuple[str, ...],
    as_of: str | None,
    python: str | None,
    devices: str,
    json_file: Path | None,
    junit_file: Path | None,
) -> None:
    """Run scenarios: files, folders, or shipped ones such as `full`. With none named, the smoke scenario."""
    options = Options(stack_choice(requirements, as_of, python), devices, launcher, use_stored=not no_cache)
    every_case = load_cases(files)
    cases = select(every_case, expression, ids)
    rerun = functools.partial(rerun_command, siblings=every_case, options=options)
    finished: dict[int, CaseResult] = {}
    terminal = Terminal(len(cases))
    try:
        with terminal, Engine(options, terminal.notify) as engine:
            run_all(cases, engine.run, engine, terminal, jobs, finished)
    finally:
        # Also after an interruption: what has finished is worth having.
        results = [finished[index] for index in sorted(finished)]
        if results:
            terminal.summary(results, rerun)
            if json_file:
                write_report(json_file, cases_json(results))
            if junit_file:
                write_report(junit_file, junit_xml(results, rerun))
    status = exit_status(results)
    if status == UsageError.exit_status:
        raise UsageError("nothing ran: every selected case was skipped")
    sys.exit(status)


def run_all(
    cases: Sequence[Case],
    run_case: Callable[[Case], CaseResult],
    engine: Engine,
    terminal: Terminal,
    jobs: int,
    finished: dict[int, CaseResult],
) -> None:
    """Puts each result in `finished` as it comes, under the index of its case."""

    def run_one(index: int) -> None:
        terminal.case_started(cases[index])
        finished[index] = run_case(cases[index])
        terminal.case_finished(finished[index])

    if jobs == 1:
        for index in range(len(cases)):
            run_one(index)
        return
    pool = ThreadPoolExecutor(jobs)
    try:
        for future in as_completed([pool.submit(run_one, index) for index in range(len(cases))]):
            future.result()
    except BaseException:
        pool.shutdown(wait=False, cancel_futures=True)
        engine.close()
        raise
    finally:
        pool.shutdown()
