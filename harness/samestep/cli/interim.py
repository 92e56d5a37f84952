"""A report while cases are still running."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path

from samestep.cli.outputs import is_stream


class InterimReport:
    """Keeps a report on disk nearly current, so that even SIGKILL leaves the finished cases, and word of the rest."""

    #: Each writing takes longer than the last, so a long run would otherwise slow down.
    _SHARE_OF_TIME = 0.02

    def __init__(self, file: Path | None, text: Callable[[], str]) -> None:
        self._file = file
        self._text = text
        self._due = 0.0
        self._lock = threading.Lock()

    def update(self) -> None:
        if self._file is None:
            return
        with self._lock, contextlib.suppress(Exception):  # the last writing reports it
            started = time.monotonic()
            if started > self._due and not self._file.is_symlink() and not is_stream(self._file):
                self._file.parent.mkdir(parents=True, exist_ok=True)
                partial = self._file.with_name(f".{self._file.name}.partial")
                try:
                    partial.write_text(self._text(), encoding="utf-8")
                    partial.replace(self._file)
                finally:
                    partial.unlink(missing_ok=True)
                self._due = started + (time.monotonic() - started) / self._SHARE_OF_TIME
