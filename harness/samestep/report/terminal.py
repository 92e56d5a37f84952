"""What the terminal shows of a run of cases."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from samestep.engine.results import CaseResult, Status
from samestep.report.grid import make_grid, tally
from samestep.report.live import plain_lines
from samestep.report.text import describe_changes, describe_gaps, describe_result, printable
from samestep.scenario.case import Case

STYLES: dict[Status, str] = {
    "passed": "green",
    "failed": "bold red",
    "xpassed": "bold red",
    "error": "bold red",
    "inconclusive": "bold yellow",
    "xfailed": "yellow",
    "skipped": "dim",
}
_PADDING = 3


def make_console(*, stderr: bool = False) -> Console:
    """Return a console that prints text without markup, since messages and file names may hold anything."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


class Terminal:
    """Shows the cases of one command as they start and finish, and sums them up. Any thread may call it."""

    def __init__(self, total: int, *, is_verbose: bool = False) -> None:
        self._console = make_console()
        self._total, self._is_verbose = total, is_verbose
        self.notify = plain_lines(self._console)
        self._finished = 0
        self._running: list[str] = []
        self._started = time.monotonic()
        self._lock = threading.Lock()
        self._spinner = self._console.status("")

    def __enter__(self) -> Terminal:
        self._spinner.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._spinner.stop()

    def remark(self, message: str) -> None:
        self._console.print(printable(message), style="dim")

    def case_started(self, case: Case) -> None:
        with self._lock:
            self._running.append(case.id)
            self._spinner.update(Text(", ".join(self._running)))

    def case_finished(self, result: CaseResult) -> None:
        with self._lock:
            self._running.remove(result.case.id)
            self._spinner.update(Text(", ".join(self._running)))
            self._finished += 1
            remarks = ["cached" if result.cached else f"{result.seconds:.1f} s"]
            if result.comparison and result.comparison.largest_gaps:
                remarks.append(f"largest gaps: {describe_gaps(result.comparison)}")
            if result.status in ("skipped", "xfailed") and result.reason:
                remarks = [printable(result.reason)]
            self._console.print(
                Text.assemble(
                    f"[{self._finished:>{len(str(self._total))}}/{self._total}] ",
                    (f"{result.status:<7}", STYLES[result.status]),
                    f" {result.case.id}  ",
                    (", ".join(remarks), "dim"),
                )
            )

    def summary(self, results: Sequence[CaseResult], rerun: Callable[[Case], str | None]) -> None:
        for result in results:
            if not result.as_expected or (result.findings and result.status == "passed"):
                text = Text(
                    "\n" + printable(describe_result(result, None if result.as_expected else rerun(result.case)))
                )
                text.stylize(STYLES[result.status], 0, len(result.status) + 1)
                self._console.print(text)
        for table in self._grids(results):
            self._console.print(table, soft_wrap=False)
        for note in dict.fromkeys(note for result in results for note in _notes(result, self._is_verbose)):
            self.remark(note)
        for changes in dict.fromkeys(describe_changes(r.comparison.changed_packages) for r in results if r.comparison):
            if changes:
                self.remark(f"from base to head: {changes}")
        devices = " and ".join(sorted({result.devices for result in results if result.devices}))
        where = f" on {devices} devices" if devices else ""
        # Whoever reads only the last line must still learn why a case that found nothing is not green.
        undecided = next((result for result in results if result.status == "inconclusive"), None)
        why = printable(f"; {undecided.case.id} is inconclusive: {undecided.reason}") if undecided else ""
        self._console.print(_counts(results) + f"{where} in {time.monotonic() - self._started:.0f} s{why}")
        if unfinished := self._total - len(results):
            message = f"The run was cut short: {unfinished} of {self._total} cases did not finish."
            self._console.print(message, style=STYLES["error"])

    def _grids(self, results: Sequence[CaseResult]) -> Iterator[Table]:
        """Yield the grid of results, cut into as many tables as it takes to fit the screen."""
        grid = make_grid(vars(result.case.settings) for result in results)
        cells = {key: _counts([results[index] for index in cell]) for key, cell in grid.cells.items()}
        groups: list[list[str]] = []
        room = 0
        for trainer in grid.trainers:
            width = max(len(trainer), *(len(text) for key, text in cells.items() if key[0] == trainer)) + _PADDING
            if width > room:
                groups.append([])
                room = self._console.width - max(map(len, grid.modes)) - 2 * _PADDING
            groups[-1].append(trainer)
            room -= width
        for trainers in groups:
            table = Table("", *(Column(Text(trainer)) for trainer in trainers), box=box.SIMPLE_HEAD)
            for mode in grid.modes:
                if any((trainer, mode) in cells for trainer in trainers):
                    table.add_row(mode, *(cells.get((trainer, mode), "") for trainer in trainers))
            yield table


def _notes(result: CaseResult, is_verbose: bool) -> list[str]:
    """A command's notes are about its script alone, so they name their case. Trainers share theirs."""
    notes = [*result.notes, *result.remarks, *result.changed] if is_verbose else result.notes
    return [f"{result.case.id}: {note}" if result.case.settings.command else note for note in notes]


def _counts(results: Sequence[CaseResult]) -> Text:
    counts = tally(result.status for result in results)
    return Text(", ").join(Text.assemble((f"{count} {status}", STYLES[status])) for status, count in counts)
