"""`samestep compare`."""

from __future__ import annotations

import sys
from typing import Any

import click

from samestep.cli.options import TakesCommand, command_options
from samestep.cli.running import ReportedRun, RunArguments, case_options
from samestep.engine.options import sides_to_compare


@click.command("compare", cls=TakesCommand)
@click.option("--base", metavar="REQ", multiple=True, help="A requirement of the stack to compare with. Repeatable.")
@click.option("--head", metavar="REQ", multiple=True, help="A requirement of the stack under test. Repeatable.")
@command_options()
@case_options
def command(base: tuple[str, ...], head: tuple[str, ...], **options: Any) -> None:
    """Run the same cases, or the command after --, on two stacks, from the same weights and batches, and compare their numbers.

    A side that is left out is the stack that `run` would take.
    """
    arguments = RunArguments(**options)
    base_stack, head_stack = sides_to_compare(arguments.options, base, head)
    own = [f"{option}={text}" for option, texts in (("--base", base), ("--head", head)) for text in texts]
    sys.exit(ReportedRun(arguments, ["compare", *own]).run(head_stack, base_stack))
