"""What the terminal shows of a single command's check."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator, Sequence

from rich.text import Text

from samestep.credentials import hide
from samestep.engine.results import CaseResult
from samestep.launch.output import own_lines
from samestep.progress import Progress
from samestep.report.fit import fit_rows
from samestep.report.live import PhasedLines
from samestep.report.table import State, notes_beside, table_lines, table_of, verdict
from samestep.report.terminal import STYLES, make_console
from samestep.report.text import describe_changes, finding_lines, labelled, next_command, printable
from samestep.scenario.case import Case

_STATE_STYLES: dict[State | None, str] = {"held": "green", "failed": "bold red", "known": "yellow"}
_SHOWN_OUTPUT = 6
_NARROWEST = 24


class CheckTerminal:
    """Shows one command's phases as they pass, and ends with its table and its verdict."""

    def __init__(self, *, is_verbose: bool = False) -> None:
        self.console = make_console()
        self._is_verbose = is_verbose
        self._progress = PhasedLines(self.console)

    def __enter__(self) -> CheckTerminal:
        self._progress.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._progress.stop()

    def notify(self, progress: Progress) -> None:
        self._progress(progress)

    def case_started(self, case: Case) -> None:
        """The phases say more."""

    def case_finished(self, result: CaseResult) -> None:
        """The summary follows at once."""

    def summary(self, results: Sequence[CaseResult], rerun: Callable[[Case], str | None]) -> None:
        (result,) = results
        findings = [_text(line) for line in finding_lines(result, "")]
        for line in findings[:1]:
            line.stylize("bold")
        rows = [_text(line) for line in labelled(list(self._rows(result, rerun(result.case))))]
        sentence = _text(verdict(result, result.case.settings.gpus))
        sentence.stylize(STYLES[result.status], 0, len(result.status))
        for block in filter(None, (findings, rows, list(self._table(result)), [sentence])):
            self.console.print(Text("\n").join([Text(), *block]))

    def _rows(self, result: CaseResult, rerun: str | None) -> Iterator[tuple[str, str]]:
        # A finding with a line of code has named the script's error already.
        if result.status == "error" or any(each.check == "crash" and not each.location for each in result.findings):
            said = own_lines(result.output)[-_SHOWN_OUTPUT:]
            yield from (("" if number else "output", line) for number, line in enumerate(said))
        yield from fit_rows(result.fit)
        yield from (("note", note) for note in notes_beside(result))
        if result.status == "failed" and result.reason:
            yield "note", result.reason
        if result.comparison and (changes := describe_changes(result.comparison.changed_packages)):
            yield "stacks", f"from base to head: {changes}"
        if self._is_verbose:
            yield from (("remark", remark) for remark in result.remarks)
            yield from (("changed", sentence) for sentence in result.changed)
        if result.logs:
            yield "logs", str(result.logs)
        if rerun and result.case.file and not result.as_expected:  # otherwise it is what the user has just typed
            yield "rerun", rerun
        if result.status == "failed" and (following := next_command(rerun)):
            yield "next", following

    def _table(self, result: CaseResult) -> Iterator[Text]:
        """Only a terminal gets long cells wrapped, so that a log can be searched for them."""
        rows = table_of(result)
        for row, (*cells, last) in zip([None, *rows], table_lines(rows), strict=False):
            line, last = _text("  " + "".join(cells)), printable(hide(last))
            indent, room = len(line), self.console.width - len(line)
            if self.console.is_terminal and room >= _NARROWEST:
                parts = textwrap.wrap(last, room, break_long_words=False, break_on_hyphens=False)
                last = f"\n{' ' * indent}".join(parts)
            line.append(last)
            if row:
                line.stylize(_STATE_STYLES.get(row.state, "dim"), indent - len(cells[-1]), indent)
                line.stylize("dim" if row.state == "not checked" else "", indent)
            else:
                line.stylize("dim")
            line.rstrip()
            yield line


def _text(line: str) -> Text:
    return Text(printable(hide(line)))
