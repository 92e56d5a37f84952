"""The JSON report while cases are still running."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path


class InterimReport:
    """Keeps the JSON on disk nearly current, so that even SIGKILL leaves the finished cases."""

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
        with self._lock, contextlib.suppress(OSError):  # the last writing reports it
            started = time.monotonic()
            is_ordinary = not self._file.is_symlink() and (self._file.is_file() or not self._file.exists())
            if is_ordinary and started > self._due:
                partial = self._file.with_name(f".{self._file.name}.partial")
                try:
                    partial.write_text(self._text(), encoding="utf-8")
                    partial.replace(self._file)
                finally:
                    partial.unlink(missing_ok=True)
                self._due = started + (time.monotonic() - started) / self._SHARE_OF_TIME
