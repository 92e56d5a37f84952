"""`samestep bisect`."""

from __future__ import annotations

from typing import Any

import click

from samestep.cli.options import TakesCommand, page_options
from samestep.cli.searching import SearchArguments, ShownSearch, package_option, subject_options
from samestep.report.search import bisection_json, bisection_text
from samestep.search.bisect import Bisector
from samestep.search.candidates import line_between


@click.command("bisect", cls=TakesCommand)
@click.option("--package", metavar="NAME", callback=package_option, help="Leave it out to search over dates.")
@click.option("--good", metavar="V", required=True, help="A release, commit or date without the finding.")
@click.option("--bad", metavar="V", required=True, help="One with it. If it is the older, the fix is found.")
@click.option("--repo", metavar="PATH_OR_URL", help="Search this git repository's commits.")
@click.option("--numbers", is_flag=True, help="Count numbers that differ from the good end's as bad.")
@subject_options
@page_options
def command(package: str | None, good: str, bad: str, repo: str | None, numbers: bool, **options: Any) -> None:
    """Find the release, commit or day at which a scenario or a command changed."""
    options["checks_command"] |= numbers
    search = ShownSearch(arguments := SearchArguments(**options), numbers=numbers)
    with search.session:
        prober = search.prober(line_between(package, good, bad, repo))
        result = Bisector(
            prober, search.show_probe, signature=arguments.signature, numbers=numbers, needs_base=search.needs_base
        ).run()
    search.conclude(bisection_text(result))
    arguments.write_reports(bisection_json(result))
