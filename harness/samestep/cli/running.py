"""What `run` and `compare` share: running cases with live progress, and reporting on them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import click

from samestep.cli.interim import InterimReport
from samestep.cli.options import (
    Arguments,
    Function,
    launch_options,
    page_options,
    report_option,
    selection_options,
    shard_option,
    shared_options_with,
    together,
    verbose_option,
)
from samestep.cli.outputs import Output, write_all
from samestep.engine.options import Options
from samestep.engine.results import CaseResult, exit_status
from samestep.engine.session import Session
from samestep.errors import UsageError
from samestep.report.check_terminal import CheckTerminal
from samestep.report.json_report import cases_json
from samestep.report.junit import junit_xml
from samestep.report.terminal import Terminal
from samestep.report.text import printable, rerun_command
from samestep.scenario.case import Case
from samestep.scenario.selection import select, selection_digest, shard_of
from samestep.scenario.vocabulary import DEVICES
from samestep.stacks.provider import StackChoice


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
    verbose_option,
    page_options,
    report_option("junit", "the results as JUnit XML"),
)


@dataclass(frozen=True, kw_only=True)
class RunArguments(Arguments):
    """The values of `case_options`."""

    #: With None, as many cases run at once as the machine has room for.
    jobs: int | None = None
    junit_file: Path | None = None
    shard: tuple[int, int] | None = None
    verbose: bool = False


class ReportedRun:
    """The selected cases of one call, run with live progress. Its reports are written even if it is interrupted."""

    def __init__(self, arguments: RunArguments, command: Sequence[str], options: Options | None = None) -> None:
        """`command` is the subcommand with its own options, for the line that reruns a case."""
        self._arguments, self.options = arguments, options or arguments.options
        self._command = command
        if not arguments.words and (given := [*arguments.command_settings, *(["expect"] if arguments.expect else [])]):
            raise UsageError(
                f"--{given[0].replace('_', '-')} is for a command after --; a scenario has the key `{given[0]}` for it"
            )
        self._every_case = arguments.every_case()
        cases = select(self._every_case, arguments.expression, arguments.ids)
        self._selection = selection_digest(cases)
        self.cases = shard_of(cases, *arguments.shard) if arguments.shard else cases
        self._finished: dict[int, CaseResult] = {}

    @property
    def results(self) -> list[CaseResult]:
        return [result for _, result in sorted(self._finished.copy().items())]

    def rerun(self, case: Case) -> str | None:
        return rerun_command(case, self._every_case, self.options, self._command)

    def json(self) -> str:
        shard = self._arguments.shard
        return cases_json(self.results, self.rerun, selected=len(self.cases), shard=shard, selection=self._selection)

    def run(self, stack: StackChoice | None = None, base: StackChoice | None = None) -> int:
        """Run the cases, report on them, and return the exit status."""
        arguments, terminal = self._arguments, self._terminal()
        outputs = self._outputs(lambda: self.results, self.json)
        interims = [InterimReport(*output) for output in outputs]

        def update_reports() -> None:
            for interim in interims:
                interim.update()

        def keep(index: int, result: CaseResult) -> None:
            self._finished[index] = result
            update_reports()
            terminal.case_finished(result)

        try:
            update_reports()
            with terminal, Session(self.options, terminal.notify) as session:
                session.run_cases(
                    self.cases, stack, base, jobs=arguments.jobs, on_start=terminal.case_started, on_result=keep
                )
        finally:
            self.report(terminal, self.results, self.json)
        return self.exit_status(self.results)

    def _terminal(self) -> Terminal | CheckTerminal:
        if len(self.cases) == 1 and self.cases[0].settings.command:
            return CheckTerminal(is_verbose=self._arguments.verbose)
        return Terminal(len(self.cases), is_verbose=self._arguments.verbose)

    def report(
        self, terminal: Terminal | CheckTerminal, results: Sequence[CaseResult], json: Callable[[], str]
    ) -> None:
        try:
            write_all(self._outputs(lambda: results, functools.cache(json)))
        finally:
            if results:
                terminal.summary(results, self.rerun)

    def _outputs(self, results: Callable[[], Sequence[CaseResult]], json: Callable[[], str]) -> list[Output]:
        def junit() -> str:
            return junit_xml(results(), self.rerun, self.cases)

        return [(self._arguments.junit_file, junit), *self._arguments.outputs(json)]

    def exit_status(self, results: Sequence[CaseResult]) -> int:
        if misconfigured := next((result for result in results if result.misconfigured), None):
            click.echo(f"error: {misconfigured.case.id}: {printable(misconfigured.reason or '')}", err=True)
        if all(result.status == "skipped" for result in results):
            if self._arguments.shard and self._arguments.shard[1] > 1:
                return 0  # other shards may hold the cases that can run, which their merged report tells
            raise UsageError("nothing ran: every selected case was skipped")
        return exit_status(results)
