"""`samestep exec`."""

from __future__ import annotations

import shutil
import sys
from pathlib import Path
from typing import Any

import click

from samestep.cli.options import Arguments, shared_options
from samestep.cli.outputs import write_report
from samestep.engine.results import CaseResult
from samestep.engine.session import Session
from samestep.errors import CannotRun, UsageError
from samestep.records.job import Command
from samestep.records.layout import MAX_GPUS
from samestep.report.json_report import finding_entry, scope_entries, to_json
from samestep.report.text import finding_rows, labelled, printable
from samestep.scenario.case import unaltered_case
from samestep.scenario.sizes import as_size


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.option("--gpus", metavar="N", type=click.IntRange(1, MAX_GPUS), required=True, help="The number of GPUs.")
@click.option(
    "--gpu-memory", metavar="SIZE", type=as_size, help="The memory of each virtual GPU, such as 8GiB. [default: 80GiB]"
)
@click.option("--keep-going", is_flag=True, help="Record each broken device rule and carry on, to list them all.")
@click.option(
    "--timeout",
    metavar="SECONDS",
    type=click.FloatRange(min=0, min_open=True),
    help="Stop the command after this long, and show every rank's stack.",
)
@shared_options
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True)
def command(gpus: int, keep_going: bool, timeout: float | None, words: tuple[str, ...], **options: Any) -> None:
    """Run any command, and every Python process that it starts, on N GPUs, virtual where real ones are missing.

    Exit status: 1 for findings, and otherwise the command's own.
    """
    arguments = Arguments(**options)
    unaltered = Command(words, str(Path.cwd()), keep_going=keep_going, keeps_streams=True)
    case = unaltered_case(unaltered, gpus, timeout, arguments.gpu_memory)
    with Session(arguments.options, lambda progress: _say(progress.text)) as session:
        target = session.target(case, session.options.stack)
        if keep_going and target.devices == "cuda":
            _say("--keep-going has no effect on real GPUs, where a broken rule is CUDA's own error")
        hardware = f"{gpus} {'virtual' if target.devices == 'virtual' else 'real'} GPU{'s' if gpus > 1 else ''}"
        hardware += f" of {arguments.gpu_memory}" if arguments.gpu_memory else ""
        _say(f"running on {hardware}")
        result = session.run_case(case)
    if result.logs:
        shutil.rmtree(result.logs, ignore_errors=True)  # the output went to the terminal
    if result.status in ("error", "skipped"):
        raise (UsageError if result.misconfigured else CannotRun)(result.reason)
    for finding in result.findings:
        click.echo("\n".join(["", f"FAILED {finding.headline}", *labelled(finding_rows(finding))]), err=True)
    for sentence in (*result.notes, *result.changed):
        _say(sentence)
    for python in (python for python in result.interpreters if Path(python).parent != target.stack.bin):
        _say(f"the command ran {python}, which is not the Python of {target.stack.description}")
    _say(_last_line(result, hardware))
    if arguments.json_file:
        facts = {"command": words, "exit_status": result.exit_status, "devices": result.devices, "gpus": gpus}
        findings = [finding_entry(finding) for finding in result.findings]
        further = {**scope_entries(result), "interpreters": result.interpreters}
        write_report(arguments.json_file, to_json(**facts, versions=result.versions, findings=findings, **further))
    sys.exit(1 if result.findings else result.exit_status)


def _last_line(result: CaseResult, hardware: str) -> str:
    """How the command ended, what was looked at, and what was not."""
    ended = "was stopped" if result.exit_status is None else f"ended with status {result.exit_status}"
    if result.crash and result.crash.location and not result.findings:
        ended += f" after {result.crash.message} at {result.crash.location}"
    pythons = f" in {', '.join(result.interpreters)}" if result.interpreters else ""
    if not result.checked and not result.findings:
        return f"the command {ended}{pythons}; nothing was checked, since none of its processes imported torch"
    if "placement" in result.not_checked and not result.findings:
        return f"the command {ended}{pythons}; its collectives agreed, but none of its processes used a GPU"
    count = len(result.findings)
    found = f"{count or 'no'} finding{'s' if count != 1 else ''}"
    if result.crash and not count:
        found = "until then, nothing was wrong"
    looked_at = f"{' and '.join(result.checked) or 'time'} on {hardware}{pythons}"
    return f"the command {ended}; {found} in {looked_at}; numbers were not compared, which `samestep check` does"


def _say(text: str) -> None:
    click.echo(f"samestep: {printable(text)}", err=True)  # standard output belongs to the command
