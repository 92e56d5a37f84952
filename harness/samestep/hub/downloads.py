"""The content of files: from the cache if it is there, and otherwise from one download that its readers share."""

from __future__ import annotations

import contextlib
import os
import tempfile
import threading
from pathlib import Path

from samestep.hub.messages import UNREACHABLE, Chunks, Failure, error

_CHUNK = 2**18


def is_stored(path: Path, length: int | None) -> bool:
    try:
        return length in (path.stat().st_size, None)
    except FileNotFoundError:
        return False


def read_stored(path: Path, part: range | None) -> Chunks:
    with path.open("rb") as file:
        part = part or range(os.fstat(file.fileno()).st_size)
        for start in part[::_CHUNK]:
            yield os.pread(file.fileno(), min(_CHUNK, part.stop - start), start)


class Downloads:
    """The downloads that are under way."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: dict[Path, _Download] = {}

    def read(self, path: Path, length: int | None, source: Chunks) -> Chunks:
        """Yield what belongs at `path`. `source` is started only if that is neither there nor on its way."""
        with self._lock:
            download = self._running.get(path)
            if (not download or download.failure) and not is_stored(path, length):
                download = self._running[path] = _Download(path, length, source)
            if download:
                download.readers += 1
        if not download:
            yield from read_stored(path, None)
            return
        try:
            position = 0
            while chunk := download.read(position):
                position += len(chunk)
                yield chunk
        finally:
            with self._lock:
                download.readers -= 1
                if not download.readers:
                    download.end()
                    if self._running.get(path) is download:
                        del self._running[path]

    def close(self) -> None:
        """Remove what is incomplete, since the process may end before the readers' threads notice."""
        with self._lock:
            for download in self._running.values():
                download.draft.unlink(missing_ok=True)


class _Download:
    """Whichever reader is furthest fetches the next chunk.

    So a reader that pauses holds up no other, and a huge file is fetched only as far as someone reads it.
    """

    def __init__(self, path: Path, length: int | None, source: Chunks) -> None:
        self._path, self._length, self._source = path, length, source
        descriptor, name = tempfile.mkstemp(dir=path.parent, prefix="draft-")
        self._file, self.draft = os.fdopen(descriptor, "wb"), Path(name)
        self._lock = threading.Lock()
        self._size = 0
        self._is_complete = False
        self.failure: Failure | OSError | None = None
        self.readers = 0

    def read(self, position: int) -> bytes:
        while position == self._size and not self._is_complete:
            # A reader that waits here looks again now and then, as the one that fetches may keep the lock to itself.
            if self._lock.acquire(timeout=0.05):
                try:
                    if position == self._size and not self._is_complete:
                        self._advance()
                finally:
                    self._lock.release()
        return os.pread(self._file.fileno(), min(_CHUNK, self._size - position), position)

    def end(self) -> None:
        self._source.close()
        self.draft.unlink(missing_ok=True)
        self._file.close()

    def _advance(self) -> None:
        if self.failure:
            raise self.failure
        try:
            self._append(next(self._source, None))
        except (Failure, OSError) as failure:
            self.failure = failure
            raise

    def _append(self, chunk: bytes | None) -> None:
        size = self._size + self._file.write(chunk or b"")
        self._file.flush()
        is_complete = size == self._length or (chunk is None and self._length is None)
        if is_complete:  # the file is in place before its last bytes are sent, since the run may end right after them
            with contextlib.suppress(FileNotFoundError):  # it was pruned, and can still be read
                self.draft.replace(self._path)
        elif chunk is None:
            raise Failure(error(UNREACHABLE, "the Hub sent a file of another size than it had announced"))
        self._size = size
        self._is_complete = is_complete
