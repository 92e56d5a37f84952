"""`samestep scan`."""

from __future__ import annotations

import sys
from typing import Any

import click

from samestep.cli.options import TakesCommand, page_options
from samestep.cli.searching import SearchArguments, ShownSearch, package_option, subject_options
from samestep.errors import CannotRun
from samestep.report.search import scan_json, scan_text
from samestep.search.candidates import release_line
from samestep.search.scan import scan


@click.command("scan", cls=TakesCommand)
@click.option("--package", metavar="NAME", required=True, callback=package_option)
@click.option("--from", "start", metavar="V", required=True, help="The first release.")
@click.option("--to", "end", metavar="V", required=True, help="The last release.")
@subject_options
@page_options
def command(package: str, start: str, end: str, **options: Any) -> None:
    """Try every release in a range, and print the good and the bad stretches. Exits with 1 if any is bad."""
    search = ShownSearch(arguments := SearchArguments(**options))
    with search.session:
        prober = search.prober(release_line(package, start, end))
        result = scan(prober, search.show_probe, arguments.signature, needs_base=search.needs_base)
    search.conclude(scan_text(result))
    arguments.write_reports(scan_json(result))
    verdicts = {probe.verdict for probe in result.probes}
    if verdicts == {"unknown"}:
        raise CannotRun("no release gave a verdict")
    sys.exit(1 if "bad" in verdicts else 0)
