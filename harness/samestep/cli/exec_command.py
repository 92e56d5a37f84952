"""`samestep exec`."""

from __future__ import annotations

import sys
from pathlib import Path

import click

from samestep.cli.options import shared_options, write_report
from samestep.engine.options import stack_choice
from samestep.errors import CannotRun
from samestep.launch.gpus import real_gpus
from samestep.launch.program import Outcome, Program, run_program
from samestep.records.program import MAX_GPUS
from samestep.report.json_report import finding_entry, to_json
from samestep.report.text import finding_rows, headline, labelled
from samestep.stacks.provider import StackChoice, StackProvider
from samestep.stacks.stack import Stack


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.option("--gpus", metavar="N", type=click.IntRange(1, MAX_GPUS), required=True, help="The number of GPUs.")
@click.option("--keep-going", is_flag=True, help="Record each broken device rule and carry on, to list them all.")
@click.option(
    "--timeout",
    metavar="SECONDS",
    type=click.FloatRange(min=0, min_open=True),
    help="Stop the command after this long, and show every rank's stack.",
)
@shared_options
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True)
def command(
    gpus: int,
    keep_going: bool,
    timeout: float | None,
    requirements: tuple[str, ...],
    as_of: str | None,
    python: str | None,
    devices: str,
    json_file: Path | None,
    words: tuple[str, ...],
) -> None:
    """Run any command, and every Python process that it starts, on N GPUs, virtual where real ones are missing.

    Exit status: 1 for findings, and otherwise the command's own.
    """
    stack, devices = _venue(stack_choice(requirements, as_of, python), words, devices, gpus)
    if keep_going and devices == "cuda":
        _say("--keep-going has no effect on real GPUs, where a broken rule is CUDA's own error")
    hardware = f"{gpus} {'virtual' if devices == 'virtual' else 'real'} GPU{'s' * (gpus > 1)}"
    _say(f"running on {hardware}")
    outcome = run_program(Program(words, stack, devices, gpus, keep_going, timeout))
    _summarize(outcome, hardware)
    if json_file:
        findings = [finding_entry(finding) for finding in outcome.findings]
        facts = {"command": words, "exit_status": outcome.status, "devices": devices, "gpus": gpus}
        write_report(json_file, to_json(**facts, versions=stack.versions, findings=findings))
    sys.exit(1 if outcome.findings else outcome.status)


def _venue(choice: StackChoice, words: tuple[str, ...], wanted: str, gpus: int) -> tuple[Stack, str]:
    available = 0 if wanted == "virtual" else len(real_gpus())
    if wanted == "cuda" and available < gpus:
        raise CannotRun(f"--devices cuda: {gpus} GPU(s) were asked for, and this machine offers {available}")
    needs = ["deepspeed"] if any("deepspeed" in word for word in words) else []
    stack = StackProvider(_say).get(choice, needs, cuda=available >= gpus)
    if wanted == "cuda" and not stack.has_cuda_torch:
        raise CannotRun(f"--devices cuda: the torch of {stack.description} was built without CUDA")
    return stack, "cuda" if available >= gpus and stack.has_cuda_torch else "virtual"


def _summarize(outcome: Outcome, hardware: str) -> None:
    for finding in outcome.findings:
        click.echo("\n".join(["", f"FAILED {headline(finding)}", *labelled(finding_rows(finding))]), err=True)
    count = len(outcome.findings)
    ending = "was stopped" if outcome.status is None else f"ended with status {outcome.status}"
    _say(f"{count or 'no'} finding{'s' * (count != 1)} on {hardware}; the command {ending}")


def _say(text: str) -> None:
    click.echo(f"samestep: {text}", err=True)  # standard output belongs to the command
