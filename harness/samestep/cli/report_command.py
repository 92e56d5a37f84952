"""`samestep report`."""

from __future__ import annotations

import functools
import sys
from pathlib import Path

import click

from samestep.cli.options import report_option
from samestep.cli.outputs import from_json, write_all
from samestep.errors import UsageError
from samestep.report import page_run, page_search
from samestep.report.json_report import to_json
from samestep.report.merge import merge_reports, report_status
from samestep.report.stored import Report, RunReport, parse_report, read_report


@click.command("report")
@click.argument("files", metavar="FILE.json...", nargs=-1, required=True, type=click.Path(path_type=Path))
@report_option("json", "the merged report as JSON")
@report_option("html", "a page that needs no network")
@report_option("markdown", "Markdown for a job summary or a bug report")
def command(
    files: tuple[Path, ...], json_file: Path | None, html_file: Path | None, markdown_file: Path | None
) -> None:
    """Render a stored JSON report, or merge those of several shards.

    Exit status: that of the merged run, and 3 if it has no findings but a shard is missing or was cut short.
    """
    for page in filter(None, (html_file, markdown_file)):
        if page.resolve() in (file.resolve() for file in files):
            raise UsageError(f"{page} is read as a report, so a page cannot be written to it")
    merged = merge_reports([(file, read_report(file)) for file in files])
    write_all(from_json(functools.cache(lambda: to_json(**merged)), json_file, html_file, markdown_file))
    report = parse_report(merged)
    click.echo("\n".join(_summary(report)))
    sys.exit(report_status(report))


def _summary(report: Report) -> list[str]:
    if not isinstance(report, RunReport):
        return [page_search.search_title(report), *page_search.search_remarks(report)]
    failures = [
        f"{case.status.upper()} {case.id}  {case.findings[0].headline if case.findings else case.reason or ''}"
        for case in page_run.worst_first(report.cases)
        if not case.as_expected
    ]
    failures += [f"{culprit.conclusion}: {culprit.finding.headline}" for culprit in report.culprits]
    facts = ", ".join(page_run.run_facts(report))
    return [*failures, *page_run.shortfalls(report), page_run.run_title(report) + (f" ({facts})" if facts else "")]
