"""`samestep doctor`."""

from __future__ import annotations

import dataclasses
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path

import click

from samestep.cli.options import shared_options
from samestep.cli.outputs import write_report
from samestep.engine.diagnosis import Ability, Diagnosis
from samestep.engine.options import Options, stack_choice
from samestep.errors import CannotRun
from samestep.report.json_report import to_json
from samestep.report.text import labelled, printable

_WIDTH = 100


@click.command("doctor")
@shared_options
def command(
    requirements: tuple[str, ...], as_of: str | None, python: str | None, devices: str, json_file: Path | None
) -> None:
    """Say what this machine can run, and why not the rest. Exits with 3 if no case can run."""
    diagnosis = Diagnosis(Options(stack_choice(requirements, as_of, python), devices))
    machine, stacks, abilities = diagnosis.machine(), diagnosis.stacks(), [*diagnosis.cases, *diagnosis.commands()]
    lines = ["This machine", *labelled(list(machine.items()))]
    for description, versions in stacks.items():
        lines += labelled([("stack", f"{description}: {', '.join(map(' '.join, versions.items()))}")])
    for title, can_run in (("Can run", True), ("Cannot run", False)):
        if group := [ability for ability in abilities if ability.can_run == can_run]:
            lines += ["", title, *_by_detail(group)]
    click.echo(printable("\n".join(lines)))
    if json_file:
        entries = [dataclasses.asdict(ability) for ability in abilities]
        write_report(json_file, to_json(machine=machine, stacks=stacks, abilities=entries))
    sys.exit(0 if any(ability.can_run for ability in diagnosis.cases) else CannotRun.exit_status)


def _by_detail(abilities: Sequence[Ability]) -> list[str]:
    names: dict[str, list[str]] = {}
    for ability in abilities:
        names.setdefault(ability.detail, []).append(ability.name)
    lines = []
    for detail, group in names.items():
        lines += textwrap.wrap(
            ", ".join(group), _WIDTH, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False
        )
        lines += [f"      {detail}"] if detail else []
    return lines
