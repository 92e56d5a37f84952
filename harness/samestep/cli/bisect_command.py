"""`samestep bisect`."""

from __future__ import annotations

from typing import Any

import click

from samestep.cli.options import page_options, write_reports
from samestep.cli.searching import SubjectCommand, package_option, search_session, subject_options
from samestep.errors import UsageError
from samestep.report.search import bisection_json, bisection_text
from samestep.search.bisect import Bisector
from samestep.search.candidates import Line, commit_line, day_line, release_line
from samestep.search.repository import Repository


@click.command("bisect", cls=SubjectCommand)
@click.option("--package", metavar="NAME", callback=package_option, help="Leave it out to search over dates.")
@click.option("--good", metavar="V", required=True, help="A release, commit or date without the finding.")
@click.option("--bad", metavar="V", required=True, help="One with it. If it is the older, the fix is found.")
@click.option("--repo", metavar="PATH_OR_URL", help="Search this git repository's commits.")
@click.option("--numbers", is_flag=True, help="Count numbers that differ from the good end's as bad.")
@subject_options
@page_options
def command(package: str | None, good: str, bad: str, repo: str | None, numbers: bool, **options: Any) -> None:
    """Find the release, commit or day at which a scenario or a command changed."""
    with search_session(options) as (call, session):
        if numbers and call.words:
            raise UsageError("--numbers needs a scenario; a command's numbers are not recorded")
        prober = session.prober(_line(package, good, bad, repo))
        result = Bisector(prober, session.show_probe, signature=call.signature, numbers=numbers).run()
    session.conclude(bisection_text(result))
    write_reports(bisection_json(result), call.json_file, call.html_file, call.markdown_file)


def _line(package: str | None, good: str, bad: str, repo: str | None) -> Line:
    if repo is None:
        return release_line(package, good, bad) if package else day_line(good, bad)
    if package is None:
        raise UsageError("--repo needs --package, the name under which the repository installs")
    return commit_line(package, Repository(repo), good, bad)
