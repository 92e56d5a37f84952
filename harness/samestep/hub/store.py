"""What the Hub has answered, kept in the cache for the other ranks, runs and checks."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import tempfile
import threading
import time
from pathlib import Path

from samestep.errors import CannotRun
from samestep.host.cache import cache_folder
from samestep.hub.messages import Answer, Request
from samestep.hub.routes import Repo
from samestep.hub.upstream import Upstream

#: For this long the Hub is not asked the same again.
_FRESH_SECONDS = 300


def stored_path(repo: Repo | None, *key: object) -> Path:
    """Return the file that `key` describes, in a folder that only this user can read and that now counts as used."""
    root = cache_folder("hub")
    root.chmod(0o700)
    folder = root / (f"{repo.kind}--{repo.id.replace('/', '--')}"[:200] if repo else "account")
    folder.mkdir(exist_ok=True)
    os.utime(folder)
    return folder / hashlib.sha256(repr(key).encode()).hexdigest()


class Answers:
    """Asks the Hub only when it must. An answer is kept under a hash of the credentials that got it."""

    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self._locks: dict[Path, threading.Lock] = {}
        #: They last for one run only, since the user may get access before the next check.
        self._refusals: dict[Path, Answer] = {}

    def get(self, request: Request, repo: Repo | None) -> Answer:
        key = (request.method, request.path, request.query, request.body, request.headers.get("authorization"))
        try:
            path = stored_path(repo, self._upstream.endpoint, *key)
        except (OSError, CannotRun):
            return self._upstream.ask(request)
        with self._locks.setdefault(path, threading.Lock()):
            if path in self._refusals:
                return self._refusals[path]
            stored, age = _load(path)
            if stored and 0 <= age < _FRESH_SECONDS:
                return stored
            answer = self._upstream.ask(request)
            if answer.status >= 500 or answer.status == 429:
                return stored or answer
            with contextlib.suppress(OSError):  # the answer is as good without a copy
                if answer.status == 200 or answer.headers.get("x-error-code") == "EntryNotFound":
                    _save(path, answer)
                else:
                    self._refusals[path] = answer
                    path.unlink(missing_ok=True)
            return answer


def _load(path: Path) -> tuple[Answer | None, float]:
    try:
        head, _, body = path.read_bytes().partition(b"\n")
        status, headers, saved = json.loads(head)
    except (OSError, ValueError):
        return None, 0
    return Answer(status, headers, body), time.time() - saved


def _save(path: Path, answer: Answer) -> None:
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix="draft-", delete=False) as draft:
        draft.write(json.dumps([answer.status, answer.headers, time.time()]).encode() + b"\n" + answer.body)
    Path(draft.name).replace(path)
