"""A command that cannot outlive the controller, and whose descendants end with it."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

import psutil

from samestep.host import janitor, keeper

Stream = int | IO[bytes] | None
#: The environment is meant for a stack, so the keeper ignores its Python variables and is told where psutil is.
_START_KEEPER = (
    f"import runpy, sys; sys.path.append({str(Path(psutil.__file__).parents[1])!r}); "
    f"runpy.run_path({keeper.__file__!r}, run_name='__main__')"
)


class KeptProcess:
    """A command under a keeper process, which ends all its descendants on `stop` or when the controller ends."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        *,
        cwd: Path | None = None,
        stdin: Stream = subprocess.DEVNULL,
        stdout: Stream = None,
        stderr: Stream = None,
    ) -> None:
        read_end, write_end = os.pipe()
        self._lifeline = os.fdopen(write_end, "wb")
        try:
            self.popen = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _START_KEEPER, str(read_end), *command],
                env=environment,
                cwd=cwd,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                pass_fds=[read_end, *janitor.held_open],
                start_new_session=True,  # Ctrl-C reaches the controller alone, which then stops things in order
            )
        finally:
            os.close(read_end)

    def status(self) -> int | None:
        """Return the exit status, or None while the command runs. A signal gives 128 plus its number."""
        return self.popen.poll()

    def stop(self) -> None:
        self._lifeline.close()
        self.popen.wait()
        for pipe in filter(None, (self.popen.stdin, self.popen.stdout)):
            try:
                pipe.close()
            except BrokenPipeError:
                continue
