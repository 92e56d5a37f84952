"""`samestep cache`."""

from __future__ import annotations

import datetime
import time
from pathlib import Path

import click
from rich.filesize import decimal

from samestep.cli.options import report_option
from samestep.cli.outputs import write_report
from samestep.engine.inventory import Entry, list_entries, remove
from samestep.host.cache import cache_root
from samestep.report.json_report import to_json

_DAY = 24 * 3600


@click.group("cache", invoke_without_command=True)
@report_option("json", "the listing as JSON")
@click.pass_context
def command(context: click.Context, json_file: Path | None) -> None:
    """List, size and prune stacks and stored results."""
    if context.invoked_subcommand is None:
        context.invoke(list_cache, json_file=json_file)


@command.command("list")
@report_option("json", "the listing as JSON")
def list_cache(json_file: Path | None) -> None:
    """Show what is stored. Stacks share most of their files with each other and with uv's cache."""
    entries = list_entries()
    click.echo(cache_root())
    for entry in entries:
        if entry.kind == "stacks":
            day = datetime.date.fromtimestamp(entry.last_used)
            sizes = f"{decimal(entry.size):>9} ({decimal(entry.own_size)} its own)"
            click.echo(f"  {entry.path.name}  last used {day}  {sizes}  {entry.description}")
    click.echo(_totals(entries) or "nothing is stored")
    if json_file:
        listing = [{**vars(entry), "path": str(entry.path)} for entry in entries]
        write_report(json_file, to_json(root=str(cache_root()), entries=listing))


@command.command("prune")
@click.option("--older-than", metavar="DAYS", type=click.FloatRange(min=0), default=30, show_default=True)
@click.option("--all", "everything", is_flag=True, help="Whatever its age.")
@click.option("--only", type=click.Choice(["stacks", "results"]), help="Leave the rest.")
def prune(older_than: float, everything: bool, only: str | None) -> None:
    """Remove what has not been used for a while. A stack that a running samestep uses is kept."""
    limit = time.time() - (0 if everything else older_than * _DAY)
    due = [entry for entry in list_entries() if entry.last_used <= limit and only in (None, entry.kind)]
    removed = [entry for entry in due if remove(entry)]
    click.echo(f"removed {_totals(removed) or 'nothing'}")
    if len(removed) < len(due):
        click.echo(f"kept {len(due) - len(removed)} in use")


def _totals(entries: list[Entry]) -> str:
    kinds = {entry.kind: [other for other in entries if other.kind == entry.kind] for entry in entries}
    return ", ".join(
        f"{kind}: {len(group)} ({decimal(sum(e.own_size for e in group))})" for kind, group in kinds.items()
    )
