"""`samestep compare`."""

from __future__ import annotations

from typing import Any

import click

from samestep.cli.running import Call, case_options, run_and_report
from samestep.engine.options import stack_choice
from samestep.errors import UsageError
from samestep.stacks.provider import StackChoice


@click.command("compare")
@click.option("--base", metavar="REQ", multiple=True, help="A requirement of the stack to compare with. Repeatable.")
@click.option("--head", metavar="REQ", multiple=True, help="A requirement of the stack under test. Repeatable.")
@case_options
def command(base: tuple[str, ...], head: tuple[str, ...], **options: Any) -> None:
    """Run the same cases on two stacks, from the same weights and batches, and compare their numbers.

    A side that is left out is the stack that `run` would take.
    """
    call = Call(**options)
    if call.devices == "both":
        raise UsageError("compare varies the stack; to vary the devices, use `samestep run --devices both`")
    if not base and not head:
        raise UsageError("give --base or --head, or there is nothing to compare")

    def side(requirements: tuple[str, ...], option: str) -> StackChoice:
        if not requirements:
            return call.options.stack
        return stack_choice([*call.requirements, *requirements], call.as_of, None, option)

    base_stack, head_stack = side(base, "--base"), side(head, "--head")
    if base_stack == head_stack:
        raise UsageError("--base and --head are the same stack")
    own = [f"{option}={text}" for option, texts in (("--base", base), ("--head", head)) for text in texts]
    run_and_report(call, lambda engine, case: engine.run(case, head_stack, base_stack), ["compare", *own])
