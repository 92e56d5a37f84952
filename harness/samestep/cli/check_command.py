"""`samestep check`."""

from __future__ import annotations

import sys
from typing import Any

import click

from samestep.cli.options import (
    command_options,
    gpu_memory_option,
    page_options,
    report_option,
    shared_options_with,
    unconfined_option,
    verbose_option,
)
from samestep.cli.running import ReportedRun, RunArguments
from samestep.scenario.vocabulary import DEVICES


@click.command("check", context_settings={"allow_interspersed_args": False})
@command_options(gpus_required=True)
@gpu_memory_option
@unconfined_option
@shared_options_with((*DEVICES, "both"))
@click.option("--no-cache", is_flag=True, hidden=True)  # a command is always run afresh
@verbose_option
@page_options
@report_option("junit", "the results as JUnit XML")
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True)
def command(**options: Any) -> None:
    """Does your own training do on N GPUs what it would do on one?

    The command runs unedited, on shrunk models and shrunk epochs, through evaluation, saving and resuming to its end.
    Its first steps then run again as one process, on the same weights and rows. It runs in a sandbox, where no change
    to a file lasts and nothing can be uploaded.
    """
    sys.exit(ReportedRun(RunArguments(**options), ["check"]).run())
