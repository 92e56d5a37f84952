"""The Markdown that `--markdown` writes, for job summaries and bug reports.

Every text of the user's goes into a code span or a fence: only there does GitHub leave @names, #numbers and HTML alone.
"""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from samestep.launch.output import own_lines
from samestep.records.finding import Finding
from samestep.report import page_run, page_search
from samestep.report.search import short
from samestep.report.stored import (
    ExploreReport,
    ProbeReport,
    RunReport,
    ScanReport,
    StoredCase,
    StoredCulprit,
    parse_report,
)
from samestep.report.table import HEADER, Row, notes_beside, table_of, verdict
from samestep.report.text import describe_changes, describe_gaps, finding_rows, labelled, next_command, scope_rows

#: GitHub drops a step's summary beyond 1 MiB, and a step may write more than one page.
_PAGE_BYTES = 400_000
#: Beyond this size, each failure gets one line, so that a usual page also fits an issue's 65,536 characters.
_DETAIL_BYTES = 45_000
_LIST_BYTES = 100_000
_SPAN_CHARACTERS = 300
_BLOCK_CHARACTERS = 6000
_MARKS = {
    "failed": "❌",
    "xpassed": "❌",
    "error": "⚠️",
    "inconclusive": "❔",
    "xfailed": "🟡",
    "passed": "✅",
    "skipped": "⏭️",
}
_STATE_MARKS = {"held": "✅", "failed": "❌", "known": "🟡", "not checked": "⏭️"}
_OUTPUT_LINES = 20
_VERDICT_MARKS = {"good": "✅", "bad": "❌", "unknown": "❔"}


def markdown_page(report: dict[str, Any]) -> str:
    parsed = parse_report(report)
    if isinstance(parsed, RunReport):
        blocks = list(_check_blocks(case) if (case := page_run.only_check(parsed)) else _run_blocks(parsed))
    else:
        blocks = list(_search_blocks(parsed))
    kept = _fitting(blocks, _PAGE_BYTES)
    if len(kept) < len(blocks):
        kept.append("The rest is left out for its size. The JSON and HTML reports have it.")
    return "\n\n".join(filter(None, kept)) + "\n"


def _check_blocks(case: StoredCase) -> Iterator[str]:
    yield f"## samestep check: {case.status}"
    quote = functools.partial(code_span, characters=_BLOCK_CHARACTERS)  # a reason ends with its advice
    yield f"{_MARKS[case.status]} {verdict(case, page_run.gpus_of(case), quote)}"
    yield _check_table(case)
    yield from _fitting((code_block("\n".join(_finding_lines(finding))) for finding in case.findings), _DETAIL_BYTES)
    if case.status == "error" and (said := own_lines(case.output)[-_OUTPUT_LINES:]):
        yield code_block("\n".join(said))
    yield _list(map(code_span, notes_beside(case)))
    yield from _comparisons([case])
    yield from _defaults([case])
    yield from _next_steps(case)
    rows = code_block("\n".join(labelled(page_run.case_rows(case, has_table=True))))
    yield f"<details><summary>What was changed, and the stack</summary>\n\n{rows}\n\n</details>"


def _check_table(case: StoredCase) -> str:
    def cells(row: Row) -> list[str]:
        state = f"{_STATE_MARKS[row.state]} {row.state}" if row.state else ""
        return [*row.cells[:2], code_span(row.check), state, code_span(row.basis)]

    return _table(HEADER, map(cells, rows)) if (rows := table_of(case)) else ""


def _run_blocks(report: RunReport) -> Iterator[str]:
    yield f"## samestep: {page_run.run_title(report)}"
    yield from (f"> **{sentence}**" for sentence in page_run.shortfalls(report))
    yield " · ".join(page_run.run_facts(report))
    if isinstance(report, ExploreReport):
        yield _list(f"{code_span(found.file)}: {code_span(found.finding.headline)}" for found in report.failures)
    yield from _fitting(map(_culprit, report.culprits), _DETAIL_BYTES)
    if report.cases:
        yield _grid(report.cases)
    failures = [case for case in page_run.worst_first(report.cases) if not case.as_expected]
    detailed = _fitting(map(_failure, failures), _DETAIL_BYTES)
    yield from detailed
    if further := failures[len(detailed) :]:
        yield f"### {page_run.counted(len(further), 'more failure')}"
        yield _list(map(_one_line, further))
    for status, heading in (("xfailed", "Expected failures"), ("skipped", "Skipped")):
        if lines := [_one_line(case) for case in report.cases if case.status == status]:
            yield f"<details><summary>{heading}: {len(lines)}</summary>\n\n{_list(lines)}\n\n</details>"
    if stacks := page_run.stacks_used(report.cases):
        yield "### Stacks"
        yield _list(f"{code_span(stack)}: {page_run.counted(count, 'case')}" for stack, count in stacks)
    yield from _comparisons(report.cases)
    yield from _defaults(report.cases)
    if notes := dict.fromkeys(note for case in report.cases for note in (*case.notes, *case.remarks)):
        yield "### Notes"
        yield _list(map(code_span, notes))
    scopes = (scope_rows(case.checked, case.not_checked, case.changed) for case in report.cases)
    if counts := Counter(row for rows in scopes for row in rows):
        lines = [
            f"{label} {code_span(text)}: {page_run.counted(n, 'case')}" for (label, text), n in counts.most_common()
        ]
        yield f"<details><summary>What was checked and changed</summary>\n\n{_list(lines)}\n\n</details>"


def _defaults(cases: Sequence[StoredCase]) -> Iterator[str]:
    changes = (change for case in cases for change in case.changed_defaults)
    if rows := dict.fromkeys((f"{c.config}.{c.name}", repr(c.base), repr(c.head)) for c in changes):
        yield "### Changed defaults"
        yield _table(["Argument", "Base", "Head"], (list(map(code_span, row)) for row in rows))
    if removed := dict.fromkeys(f"{gone.config}.{gone.name}" for c in cases for gone in c.removed_arguments):
        listed = _list(map(code_span, removed))
        yield f"<details><summary>Removed arguments: {len(removed)}</summary>\n\n{listed}\n\n</details>"


def _comparisons(cases: Sequence[StoredCase]) -> Iterator[str]:
    """What differs between the two sides. A case that passes has no section of its own, so its gaps stand here."""
    compared = [(case, case.comparison) for case in cases if case.comparison]
    if not compared:
        return
    yield "### From base to head"
    changes = dict.fromkeys(describe_changes(comparison.changed_packages) for _, comparison in compared)
    yield from _fitting(map(code_block, filter(None, changes)), _DETAIL_BYTES)
    passed = [(case, describe_gaps(comparison)) for case, comparison in compared if case.status == "passed"]
    yield _list(f"{code_span(case.id)}: largest gaps {code_span(gaps)}" for case, gaps in passed if gaps)
    fixes = ([case.id, *_finding_lines(finding)] for case, _ in passed for finding in case.findings)
    yield from _fitting((code_block("\n".join(lines)) for lines in fixes), _DETAIL_BYTES)


def _grid(cases: Sequence[StoredCase]) -> str:
    grid = page_run.case_grid(cases)

    def cell(trainer: str, mode: str) -> str:
        counts = page_run.status_counts(cases[index] for index in grid.cells.get((trainer, mode), ()))
        return "<br>".join(f"{_MARKS[status]} {count} {status}" for status, count in counts)

    rows = ([code_span(mode), *(cell(trainer, mode) for trainer in grid.trainers)] for mode in grid.modes)
    return _table(["", *map(code_span, grid.trainers)], rows)


def _culprit(culprit: StoredCulprit) -> str:
    lines = [*_finding_lines(culprit.finding), *labelled(page_run.culprit_rows(culprit))]
    return f"### {code_span(culprit.conclusion)}\n\n" + code_block("\n".join(lines))


def _failure(case: StoredCase) -> str:
    lines = [line for finding in case.findings for line in _finding_lines(finding)]
    blocks = [f"### {_MARKS[case.status]} {code_span(case.id)} {case.status}"]
    # Clipped apart, so that a long finding does not push out the versions.
    parts = [_clipped("\n".join(part), _BLOCK_CHARACTERS) for part in (lines, labelled(page_run.case_rows(case)))]
    if any(parts):
        blocks.append(code_block("\n".join(filter(None, parts)), characters=2 * _BLOCK_CHARACTERS + 1))
    if scenario := page_run.scenario_text(case):
        blocks += ["As a scenario:", code_block(scenario, "yaml")]
    return "\n\n".join([*blocks, *_next_steps(case)])


def _next_steps(case: StoredCase) -> Iterator[str]:
    if case.rerun and not case.as_expected:
        yield from ("To rerun:", code_block(case.rerun, "sh"))
    if case.status == "failed" and (following := next_command(case.rerun)):
        yield from ("To learn more:", code_block(following, "sh"))


def _finding_lines(finding: Finding) -> list[str]:
    return [finding.headline, *labelled(finding_rows(finding))]


def _one_line(case: StoredCase) -> str:
    why = case.findings[0].headline if case.findings and not case.as_expected else case.reason
    return f"{code_span(case.id)} {case.status}" + (f": {code_span(why)}" if why else "")


def _search_blocks(report: ProbeReport) -> Iterator[str]:
    yield f"## samestep {page_search.search_name(report)}: {page_search.search_title(report, code_span)}"
    yield " ".join(page_search.search_remarks(report, code_span))
    if isinstance(report, ScanReport) and report.requirement:
        yield "To exclude the bad releases:"
        yield code_block(report.requirement)
    yield from _fitting(
        (
            code_block("\n".join([*_finding_lines(seen.finding), *labelled(seen.rows)]))
            for seen in page_search.evidence(report)
        ),
        _DETAIL_BYTES,
    )
    yield " · ".join(page_search.search_facts(report)) + ":"
    groups = page_search.stretches(report) if isinstance(report, ScanReport) else [[probe] for probe in report.probes]
    rows = (
        [
            " to ".join(dict.fromkeys(code_span(short(probe.version)) for probe in (group[0], group[-1]))),
            f"{_VERDICT_MARKS[group[0].verdict]} {group[0].verdict}",
            code_span(page_search.probe_remark(group[0])),
        ]
        for group in groups
    )
    yield _table(["Version", "Verdict", "Why"], rows)


def code_span(text: str, characters: int = _SPAN_CHARACTERS) -> str:
    line = _clipped(" ".join(text.split()), characters)
    ticks = "`" * (_longest_ticks(line) + 1)
    padding = " " if "`" in line else ""
    return f"{ticks}{padding}{line}{padding}{ticks}" if line else ""


def code_block(text: str, language: str = "text", characters: int = _BLOCK_CHARACTERS) -> str:
    text = _clipped(text, characters)
    ticks = "`" * max(_longest_ticks(text) + 1, 3)
    return f"{ticks}{language}\n{text}\n{ticks}"


def _longest_ticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)


def _clipped(text: str, characters: int) -> str:
    return text if len(text) <= characters else text[: characters - 1] + "…"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    # A table is cut into cells before code spans are read, so a pipe needs its backslash even there.
    cells = [header, ["---"] * len(header), *rows]
    return _lines(["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in cells])


def _list(items: Iterable[str]) -> str:
    return _lines([f"- {item}" for item in items])


def _lines(lines: Sequence[str]) -> str:
    kept = _fitting(lines, _LIST_BYTES)
    rest = [f"\nAnd {len(lines) - len(kept)} more, left out for size."] if len(kept) < len(lines) else []
    return "\n".join([*kept, *rest])


def _fitting(texts: Iterable[str], budget: int) -> list[str]:
    """Return as many of the first texts as fit in `budget` bytes."""
    kept = []
    for text in texts:
        budget -= len(text.encode()) + 2
        if budget < 0:
            break
        kept.append(text)
    return kept
