"""Answers to requests for files."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import uuid

from samestep.errors import CannotRun
from samestep.host.cache import explain
from samestep.hub.downloads import Downloads, is_stored, read_stored
from samestep.hub.messages import Answer, Chunks, Failure, Request, error
from samestep.hub.routes import File
from samestep.hub.store import Answers, stored_path
from samestep.hub.upstream import Upstream
from samestep.hub.weights import are_weights


class Files:
    """Serves a file, stored or not, only to a client whose credentials got its description from the Hub."""

    def __init__(self, upstream: Upstream, answers: Answers, *, passes_weights: bool) -> None:
        self._upstream, self._answers, self._passes_weights = upstream, answers, passes_weights
        self._downloads = Downloads()
        self.withheld: list[str] = []

    def close(self) -> None:
        self._downloads.close()

    def answer(self, request: Request, file: File) -> Answer:
        request = dataclasses.replace(request, query="", body=b"")
        described = self._answers.get(dataclasses.replace(request, method="HEAD"), file.repo)
        if described.status != 200:
            return described
        headers = described.headers | {"accept-ranges": "bytes"}
        # Weights are described truly. A client then uses a copy that it has, and does not note the file as missing.
        if request.method == "HEAD":
            return Answer(200, headers)
        size = int(headers["content-length"]) if "content-length" in headers else None
        self._refuse_weights(file, size)
        if part := _asked_part(request.headers.get("range", ""), size):
            headers |= {"content-length": str(len(part)), "content-range": f"bytes {part.start}-{part[-1]}/{size}"}
        try:
            return Answer(
                206 if part else 200, headers, chunks=_started(self._content(request, file, headers, size, part))
            )
        except (OSError, CannotRun) as problem:
            reason = explain(problem) if isinstance(problem, OSError) else problem
            return error(507, f"samestep cannot store {file.name}: {reason}")

    def _content(
        self, request: Request, file: File, headers: dict[str, str], size: int | None, part: range | None
    ) -> Chunks:
        commit = headers.get("x-repo-commit", "")
        version = headers.get("x-linked-etag") or headers.get("etag") or commit or uuid.uuid4()
        key = (self._upstream.endpoint, file.name, version, size)
        if is_stored(whole := stored_path(file.repo, *key), size):
            return read_stored(whole, part)
        if commit.isalnum() and file.around_revision:  # a branch may have moved since the file was described
            request = dataclasses.replace(request, path=commit.join(file.around_revision))
        source = self._measured(file, self._upstream.download(request, part))
        if part and len(part) != size:  # a streamed data set is read in the same parts by every run
            return self._downloads.read(stored_path(file.repo, *key, part), len(part), source)
        return self._downloads.read(whole, size, source)

    def _measured(self, file: File, chunks: Chunks) -> Chunks:
        """Stop at the size of weights, since a mirror need not announce the size of a file."""
        size = 0
        with contextlib.closing(chunks):
            for chunk in chunks:
                self._refuse_weights(file, size := size + len(chunk))
                yield chunk

    def _refuse_weights(self, file: File, size: int | None) -> None:
        if not self._passes_weights and are_weights(file.repo, file.name, size):
            if (name := f"{file.repo.id}/{file.name}") not in self.withheld:
                self.withheld.append(name)
            raise Failure(error(403, f"samestep does not download weights such as {name} without --full-size"))


def _asked_part(header: str, size: int | None) -> range | None:
    """Return the bytes that a Range header asks for, or None for the whole file, which a server may always send."""
    match = re.fullmatch(r"bytes=(?=.*\d)(\d{0,20})-(\d{0,20})", header)
    if not match or size is None:
        return None
    first, last = match.groups()
    part = range(size)[int(first) : int(last or size) + 1] if first else range(max(size - int(last), 0), size)
    if not part:
        raise Failure(Answer(416, {"content-range": f"bytes */{size}"}))
    return part


def _started(chunks: Chunks) -> Chunks:
    """Fetch the first chunk now, while a failure can still be the status of the answer."""
    first = next(chunks, b"")

    def whole() -> Chunks:
        with contextlib.closing(chunks):
            yield b""
            yield from filter(None, [first])
            yield from chunks

    started = whole()
    next(started)  # closing a generator that has not begun would skip its clean-up
    return started
