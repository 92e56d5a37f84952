"""The command's standard output and error."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from samestep.credentials import hide
from samestep.errors import CannotRun


class _Stream:
    """A text stream that shows no credentials, and whose failure does not end the run."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.failure: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._surviving():
            self._stream.write(hide(text))
        return len(text)

    def flush(self) -> None:
        with self._surviving():
            self._stream.flush()

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = error
            with Path(os.devnull).open("wb") as nowhere:  # or Python fails again as it flushes at exit
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextlib.contextmanager
def guarded_streams() -> Iterator[None]:
    """Output that is lost turns a status of 0 into 3, unless its reader had left, as `head` does."""
    with Path(os.devnull).open("w") as nowhere:
        out: Any = _Stream(sys.stdout or nowhere)
        err: Any = _Stream(sys.stderr or nowhere)
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            try:
                yield
            except SystemExit as ending:
                out.flush()
                if out.failure and not isinstance(out.failure, BrokenPipeError):
                    print(f"error: cannot write to standard output: {out.failure.strerror}", file=err, flush=True)
                    ending.code = ending.code or CannotRun.exit_status
                raise
