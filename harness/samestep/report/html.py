"""The page that `--html` writes: one file that needs nothing else."""

from __future__ import annotations

import functools
from typing import Any

import jinja2

from samestep.report import charts, page_parting, page_run, page_search, page_timeline, table
from samestep.report.fit import fit_chart
from samestep.report.page_devices import device_map
from samestep.report.page_memory import memory_charts
from samestep.report.search import short
from samestep.report.stored import BisectReport, RunReport, parse_report
from samestep.report.text import next_command

#: A shape for each status and verdict, so that none is told by its colour alone.
_MARKS = {
    "failed": "✕",
    "xpassed": "!",
    "error": "?",
    "inconclusive": "…",
    "xfailed": "≈",
    "passed": "✓",
    "skipped": "-",
    "bad": "✕",
    "unknown": "?",
    "good": "✓",
}
#: Later failures start folded: a browser lays out only what is open.
_OPEN_FAILURES = 10


def html_page(report: dict[str, Any]) -> str:
    parsed = parse_report(report)
    if isinstance(parsed, RunReport) and (case := page_run.only_check(parsed)):
        return _environment().get_template("check.html").render(case=case)
    if isinstance(parsed, RunReport):
        cases = page_run.worst_first(parsed.cases)
        # The grid keeps the scenario's order, and links into the list, which has the worst first.
        numbers = {id(case): number for number, case in enumerate(cases, 1)}
        anchors = [f"case-{numbers[id(case)]}" for case in parsed.cases]
        template = _environment().get_template("run.html")
        return template.render(report=parsed, cases=cases, anchors=anchors, open_failures=_OPEN_FAILURES)
    suspects = page_search.suspects(parsed) if isinstance(parsed, BisectReport) else []
    return _environment().get_template("search.html").render(report=parsed, suspects=suspects)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("samestep.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(
        runs=page_run, searches=page_search, charts=charts, device_map=device_map, short=short, marks=_MARKS
    )
    environment.globals.update(partings=page_parting, next_command=next_command, memory_charts=memory_charts)
    environment.globals.update(tables=table, fit_chart=fit_chart, timelines=page_timeline)
    return environment
