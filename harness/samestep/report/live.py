"""Showing the progress of work while it is under way."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from rich.console import Console
from rich.text import Text

from samestep.progress import Notify, Progress
from samestep.report.text import printable

#: Where nothing can be redrawn, as in the log of a CI job, a silence this long is broken by a line.
_SILENT_SECONDS = 30


def plain_lines(console: Console) -> Notify:
    """Return a listener for work whose phases would only confuse, as in several cases at once."""

    def show(progress: Progress) -> None:
        if progress.activity != "phase":
            console.print(printable(progress.text), style="dim")

    return show


class PhasedLines:
    """The progress of one long case. A line has the time so far and its phase, whose first also says what remains."""

    def __init__(self, console: Console, clock: Callable[[], float] = time.monotonic) -> None:
        self._console, self._clock = console, clock
        self._started = self._last_line = clock()
        self._phase = Progress("phase", "setup")
        self._is_announced = False
        self._said: set[str] = set()
        self._lock = threading.Lock()
        self._spinner = console.status("")
        self._has_ended = threading.Event()
        self._ticker = threading.Thread(target=self._tick_until_stopped, daemon=True)

    def start(self) -> None:
        self._spinner.start()
        self._ticker.start()

    def stop(self) -> None:
        self._has_ended.set()
        self._ticker.join()
        self._spinner.stop()

    def __call__(self, progress: Progress) -> None:
        with self._lock:
            if progress.activity == "phase":
                self._phase, self._is_announced = progress, False
            elif progress.text not in self._said or not self._is_announced:
                self._said.add(progress.text)
                self._print(progress.text.strip(), with_remaining=not self._is_announced)

    def tick(self) -> None:
        with self._lock:
            if self._console.is_terminal:
                self._spinner.update(Text(self._line("", with_remaining=True).strip()))
            elif self._clock() - self._last_line >= _SILENT_SECONDS:
                self._print("still at work", with_remaining=True)

    def _tick_until_stopped(self) -> None:
        while not self._has_ended.wait(0.5):
            self.tick()

    def _print(self, text: str, *, with_remaining: bool) -> None:
        self._is_announced, self._last_line = True, self._clock()
        self._console.print(self._line(text, with_remaining=with_remaining), style="dim")

    def _line(self, text: str, *, with_remaining: bool) -> str:
        minutes, seconds = divmod(int(self._clock() - self._started), 60)
        remaining = f"(then {', '.join(self._phase.remaining)})" if with_remaining and self._phase.remaining else ""
        return printable(
            f"{minutes:>2}:{seconds:02}  {self._phase.text:<10} {' '.join(filter(None, [text, remaining]))}"
        )
