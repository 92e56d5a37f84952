"""`samestep list`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from samestep.cli.options import selection_options, shard_option, shared_options, warn
from samestep.cli.outputs import write_report
from samestep.report.json_report import to_json
from samestep.scenario.load import load_cases
from samestep.scenario.selection import select, shard_of


@click.command("list")
@click.argument("files", metavar="[FILE]...", nargs=-1)
@selection_options
@shard_option
@shared_options
def command(
    files: tuple[str, ...],
    expression: str | None,
    ids: tuple[str, ...],
    shard: tuple[int, int] | None,
    json_file: Path | None,
    **_: Any,
) -> None:
    """Print the id of each case, without running any. The stack options do not change the list."""
    cases = select(load_cases(files, warn), expression, ids)
    cases = shard_of(cases, *shard) if shard else cases
    reasons = [case.settings.why_impossible() for case in cases]
    lines = (
        f"{case.id}  (skipped: {reason})" if reason else case.id for case, reason in zip(cases, reasons, strict=True)
    )
    click.echo("\n".join(lines))
    if json_file:
        entries = [
            {
                "id": case.id,
                "scenario": case.scenario,
                "skip": reason,
                "settings": case.settings.model_dump(mode="json"),
            }
            for case, reason in zip(cases, reasons, strict=True)
        ]
        write_report(json_file, to_json(cases=entries))
