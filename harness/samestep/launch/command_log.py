"""The output of a command, which reaches the disk only once all its secrets are known and masked."""

from __future__ import annotations

import contextlib
import os
import selectors
import threading
from typing import IO

from samestep.credentials import hide, learn, secrets_in
from samestep.launch.supervisor import DROPPED, MAX_LOG_BYTES
from samestep.records.job import RunFolder


class CommandLog:
    """Reads a command's output, and the secrets that its processes name, such as those that a wrapper exported."""

    def __init__(self, output: IO[bytes], folder: RunFolder) -> None:
        self._folder = folder
        self._output, self._secrets = bytearray(), bytearray()
        self._selector = selectors.PollSelector()
        self._selector.register(os.dup(output.fileno()), selectors.EVENT_READ, self._output)
        self._selector.register(os.open(folder.secrets, os.O_RDWR), selectors.EVENT_READ, self._secrets)
        self._has_ended = threading.Event()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def close(self) -> None:
        """Call this once the command has ended."""
        self._has_ended.set()
        self._reader.join()
        for key in self._selector.get_map().values():
            os.close(key.fd)
        output = os.fsdecode(bytes(self._output))
        learn([*os.fsdecode(bytes(self._secrets)).splitlines(), *secrets_in([output], {})])  # `set -x` shows some
        with contextlib.suppress(OSError):  # the folder is being removed, or the disk is full
            self._folder.launcher_log.write_bytes(os.fsencode(hide(output)))

    def _read(self) -> None:
        is_open = True
        while (ready := self._selector.select(0.5 if is_open else 0)) or (is_open and not self._has_ended.is_set()):
            for key, _ in ready:
                key.data.extend(chunk := os.read(key.fd, 1 << 16))
                if not chunk:
                    self._selector.unregister(key.fd)
                    os.close(key.fd)
                    is_open = False
            if len(self._output) > MAX_LOG_BYTES:
                # Whole lines are kept, since the end of a secret could not be recognised.
                self._output[:] = DROPPED + self._output[-MAX_LOG_BYTES // 4 :].partition(b"\n")[2]
