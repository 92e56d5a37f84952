"""`samestep nightly`."""

from __future__ import annotations

import dataclasses
import datetime
import json
import sys
import time
from pathlib import Path
from typing import Any

import click

from samestep.cli.options import TakesCommand, command_options
from samestep.cli.outputs import writable, write_report
from samestep.cli.running import ReportedRun, RunArguments, case_options
from samestep.engine.options import Options, stack_choice
from samestep.engine.session import Session
from samestep.errors import UsageError
from samestep.report.json_report import to_json
from samestep.report.nightly import failure_entry, failure_text, nightly_markdown
from samestep.report.search import short
from samestep.report.text import printable
from samestep.scenario.vocabulary import SUFFIXES
from samestep.search.nightly import Failure, Investigator, distinct_failures
from samestep.search.nightly_stacks import HEADS, base_stack, head_stack
from samestep.search.probe import Probe
from samestep.search.subjects import Cases
from samestep.stacks.provider import StackChoice


@click.command("nightly", cls=TakesCommand)
@click.option("--stack", type=click.Choice(HEADS), help="The stack under test. [default: newest, without --head]")
@click.option("--head", metavar="REQ", multiple=True, help="A requirement of the stack under test. Repeatable.")
@click.option("--base", metavar="REQ", multiple=True, help="One of the stack that is known to be good. Repeatable.")
@click.option("--base-as-of", metavar="DATE", help="Resolve the base as of this day.")
@click.option(
    "--budget", metavar="SECONDS", type=click.IntRange(min=0), default=3600, show_default=True, help="For all searches."
)
@click.option(
    "--summary", type=click.Path(dir_okay=False, path_type=Path), callback=writable, help="Append Markdown here."
)
@command_options()
@case_options
def command(
    stack: str | None,
    head: tuple[str, ...],
    base: tuple[str, ...],
    base_as_of: str | None,
    budget: int,
    summary: Path | None,
    **options: Any,
) -> None:
    """Run scenarios, and trace each failure that the base does not have to a release or a commit.

    The base is the pinned default stack. If you name another, the numbers are also compared with it, as by `compare`.
    The exit status is that of the run.
    """
    arguments = RunArguments(**options)
    if arguments.python:
        raise UsageError("a search builds a stack for each probe, so it cannot take --python")
    if arguments.devices == "both":
        raise UsageError("a search runs on one kind of device; `samestep run --devices both` compares the two")
    if summary and summary.suffix.lower() in SUFFIXES:
        raise UsageError(f"--summary: Markdown would be appended to {summary}; name another file")
    shared = stack_choice(arguments.requirements, None, None)
    good = base_stack(shared, stack_choice(base, _checked_date(base_as_of), None, "--base"))
    today = datetime.datetime.now(datetime.timezone.utc).date()
    tested = head_stack(stack, shared, stack_choice(head, arguments.as_of, None, "--head"), today)
    on_head = dataclasses.replace(arguments.options, stack=tested)
    compares = bool(base or base_as_of) and good != tested
    if compares:
        own = {"--stack": [stack], "--head": head, "--base": base, "--base-as-of": [base_as_of]}
        rerun = [f"{option}={text}" for option, texts in own.items() for text in texts if text]
        reported = ReportedRun(arguments, ["nightly", *rerun, "--budget=0"])
    else:
        reported = ReportedRun(arguments, ["run"], on_head)

    failures: list[Failure] = []
    try:
        status = reported.run(tested, good) if compares else reported.run()
        failures = distinct_failures(sorted(reported.results, key=lambda result: result.case.id))
        _investigate(failures, good, on_head, time.monotonic() + budget)
    finally:  # a job that is cancelled in the middle of a search still tells what it found
        run = json.loads(reported.json())
        try:
            arguments.write_reports(to_json(**run, culprits=list(map(failure_entry, failures))))
        finally:
            if summary:
                write_report(summary, nightly_markdown(failures, good, on_head, run), append=True)
    sys.exit(status)


def _checked_date(text: str | None) -> str | None:
    try:
        return text and str(datetime.date.fromisoformat(text))
    except ValueError:
        raise UsageError(f"--base-as-of: expected a date written YYYY-MM-DD, not {text!r}") from None


def _investigate(failures: list[Failure], base: StackChoice, head: Options, deadline: float) -> None:
    def show(probe: Probe) -> None:
        click.echo(printable(f"{probe.verdict:<7} {short(probe.version)}  {probe.story}".rstrip()))

    with Session(head) as session:
        investigator = Investigator(lambda case: Cases(session, [case]), base, head.stack, deadline, show)
        for number, failure in enumerate(failures, 1):
            click.echo(
                printable(f"\nsearching for the cause of {failure.finding.signature} ({number}/{len(failures)})")
            )
            investigator.investigate(failure)
            click.echo(printable(f"\n{failure_text(failure, head)}"))
