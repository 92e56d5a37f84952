"""What a nightly run learnt about its failures, as text, Markdown and JSON."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from samestep.engine.options import Options
from samestep.report.json_report import finding_entry
from samestep.report.markdown import code_block, code_span, markdown_page
from samestep.report.page_run import counted
from samestep.report.page_search import search_title
from samestep.report.search import bisection_json, short
from samestep.report.stored import BisectReport
from samestep.report.text import command_arguments, describe_changes, finding_rows, labelled, printable, shell_line
from samestep.scenario.requirements import package_name
from samestep.search.nightly import Failure
from samestep.stacks.provider import StackChoice

#: With the run's own page, this keeps a summary within the 1 MiB that GitHub shows.
_MOST_SECTIONS = 20
_MOST_CASES_NAMED = 5


def nightly_markdown(failures: Sequence[Failure], base: StackChoice, head: Options, run: dict[str, Any] | None) -> str:
    """Return the culprits, followed by the page of the `run`. The text can be appended to any Markdown."""
    blocks = [
        f"## samestep nightly: {counted(len(failures), 'distinct failure')}" if failures else "## samestep nightly",
        f"Tested {_describe(head.stack)}" + (f", against {_describe(base)} as the base." if failures else "."),
    ]
    for failure in failures[:_MOST_SECTIONS]:
        blocks += _section(failure, head)
    if further := failures[_MOST_SECTIONS:]:
        blocks.append(f"The JSON report has {len(further)} more.")
    blocks.append(markdown_page(run) if run else "No case finished.\n")
    return "\n" + printable("\n\n".join(blocks))


def failure_text(failure: Failure, head: Options) -> str:
    rows = [("finding", failure.finding.headline), *_rows(failure), ("search", _bisect_command(failure, head))]
    return "\n".join([_conclusion(failure, str), *labelled([row for row in rows if row[1]])])


def failure_entry(failure: Failure) -> dict[str, Any]:
    return {
        "conclusion": _conclusion(failure, str),
        "finding": finding_entry(failure.finding),
        "cases": [result.case.id for result in failure.results],
        "is_new": failure.is_new,
        "suspects": failure.suspects,
        "bisect": _bisect_report(failure),
        "obstacle": failure.obstacle,
    }


def _bisect_report(failure: Failure) -> dict[str, Any] | None:
    return json.loads(bisection_json(failure.search.result)) if failure.search and failure.search.result else None


def _conclusion(failure: Failure, quote: Callable[[str], str]) -> str:
    if report := _bisect_report(failure):
        return search_title(BisectReport.model_validate(report), quote)
    if search := failure.search:
        good, bad = (quote(f"{search.line.package} {short(end)}") for end in search.ends)
        return f"The change lies between {good}, which is good, and {bad}"
    if failure.suspects:
        return f"The change comes from {quote(describe_changes(failure.suspects))}"
    if failure.is_new is None:
        return "A failure that may or may not be new"
    return "A new failure, whose cause was not found" if failure.is_new else "Not a new failure"


def _section(failure: Failure, head: Options) -> Iterator[str]:
    yield f"### {_conclusion(failure, code_span)}"
    yield code_block("\n".join([failure.finding.headline, *labelled([row for row in _rows(failure) if row[1]])]))
    if failure.search and failure.search.probes:
        probes = (f"{code_span(short(probe.version))} {probe.verdict}" for probe in failure.search.probes)
        yield f"Probes: {', '.join(probes)}."
    if command := _bisect_command(failure, head):
        yield "To finish the search:" if failure.obstacle else "To confirm it:"
        yield code_block(command, "sh")


def _rows(failure: Failure) -> Iterator[tuple[str, str]]:
    yield from finding_rows(failure.finding)
    ids = [result.case.id for result in failure.results]
    further = len(ids) - _MOST_CASES_NAMED
    yield "cases", ", ".join(ids[:_MOST_CASES_NAMED]) + (f" and {further} more" if further > 0 else "")
    if failure.search and (result := failure.search.result):
        line = result.line
        newer = result.boundary.good if line.is_backwards else result.boundary.bad
        yield "commit", next(candidate.remark for candidate in line.candidates if candidate.name == newer.version)
        others = {name: change for name, change in result.changes.items() if name != line.package}
        yield "also", f"changed: {describe_changes(others)}" if others else ""
    yield "stopped", failure.obstacle or ""


def _bisect_command(failure: Failure, head: Options) -> str:
    search, case = failure.search, failure.case
    if not (search and case and (case.file or case.settings.command)):
        return ""
    package, (good, bad) = search.line.package or "", search.ends
    others = tuple(item for item in search.stack.packages if package_name(item) != package)
    words = ["samestep", "bisect", *([str(case.file), "--case", case.id] if case.file else ["--check"])]
    words += ["--signature", failure.finding.signature, *(["--numbers"] if failure.is_change_of_numbers else [])]
    words += ["--package", package, *(["--repo", search.repository] if search.repository else [])]
    words += ["--good", good, "--bad", bad, *replace(head, stack=replace(search.stack, packages=others)).as_arguments()]
    return shell_line(words if case.file else [*words, *command_arguments(case)])


def _describe(choice: StackChoice) -> str:
    if choice == StackChoice():
        return "the pinned default stack"
    packages = ", ".join(map(code_span, choice.packages)) or "the newest releases"
    return f"{packages} as of {choice.as_of}" if choice.as_of else packages
