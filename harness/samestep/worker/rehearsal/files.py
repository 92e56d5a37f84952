"""Noting which paths each rank uses, and which collectives lie between those uses."""

from __future__ import annotations

import builtins
import contextlib
import fcntl
import functools
import io
import os
import re
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

from samestep.records.source import outside_copies
from samestep.records.timeline import Access
from samestep.virtual.core import sites
from samestep.virtual.distributed import interception
from samestep.virtual.distributed.interception import CollectiveCall
from samestep.worker.hooks import around
from samestep.worker.rehearsal.board import Board

#: Caches look after their own files.
_NOT_THE_RUNS = re.compile(r"^/(dev|proc|sys)/|/(\.cache|__pycache__|site-packages|huggingface)/|\.lock$")
_MOST_ACCESSES = 20_000


class Files:
    def __init__(self, board: Board, ours: list[Path], output: Path) -> None:
        """What happens in `ours` is no access of the run's, apart from the `output` folder that a script is given."""
        self._board, self._output = board, f"{output}/"
        self._ours = tuple(f"{os.path.realpath(folder)}/" for folder in ours)
        self._temporary = f"{tempfile.gettempdir()}/"
        self._barriers = self._waits = self._count = 0
        self._inside = threading.local()
        self._noted: set[Access] = set()
        self._looked_for: set[str | None] = set()

    def install(self) -> None:
        interception.observers.append(self._note_collective)
        # A partial object is not bound as a method where a class holds `open` as an attribute.
        builtins.open = io.open = functools.update_wrapper(functools.partial(self._open, io.open), io.open)
        for owner, name in ((os, "rename"), (os, "replace"), (shutil, "move")):
            around(owner, name, self._rename)
        for owner, name in ((os, "remove"), (os, "unlink"), (shutil, "rmtree")):
            around(owner, name, self._remove)
        around(os, "symlink", self._link)
        for holder, name in ((os.path, "exists"), (os.path, "isfile"), (Path, "exists"), (Path, "is_file")):
            around(holder, name, self._look_for)
        for owner, name in (
            (time, "sleep"),
            (fcntl, "flock"),
            (fcntl, "lockf"),
            (dist.Store, "wait"),
            (dist.Store, "get"),
        ):
            around(owner, name, self._wait)

    def note(self, action: Any, path: Any, target: Any = None, *, is_ordered: bool = False) -> None:
        if (
            getattr(self._inside, "depth", 0)
            or len(self._noted) > _MOST_ACCESSES
            or not (real := self.real(path, action))
        ):
            return
        waits = self._waits + (is_ordered or threading.current_thread() is not threading.main_thread())
        if (
            access := Access(action, real, self._barriers, waits, self.real(target), real in self._looked_for)
        ) not in self._noted:
            self._noted.add(access)
            with self.unseen():
                self._board.write("access", site=_asking_site(), access=access)

    def real(self, path: Any, action: str = "") -> str | None:
        """The absolute path that the user knows, or None for a descriptor and for what is not the run's own."""
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        real = outside_copies(os.path.abspath(os.fsdecode(path)))  # noqa: PTH100
        if f"{real}/".startswith(self._output):
            return real
        if real.startswith(self._temporary):
            return real if action in ("saves", "renames") else None
        return None if real.startswith(self._ours) or _NOT_THE_RUNS.search(real) else real

    @contextlib.contextmanager
    def unseen(self) -> Iterator[None]:
        """What a noted call does on its way is no further access."""
        self._inside.depth = getattr(self._inside, "depth", 0) + 1
        try:
            yield
        finally:
            self._inside.depth -= 1

    def note_reading(self, path: Any) -> None:
        with contextlib.suppress(OSError, TypeError, ValueError):
            if self.real(path) and not self._board.is_from_before(path):
                self.note("reads", path)

    def _open(self, original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if "w" in mode:
            self.note("writes", file)
        elif "r" in mode:  # appending, and creating what must not exist, are safe among ranks
            self.note_reading(file)
        return original(file, mode, *args, **kwargs)

    def _rename(self, original: Callable[..., Any], src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
        if self.real(src) or self.real(dst):
            self.note("renames", src, dst)
        with self.unseen():
            return original(src, dst, *args, **kwargs)

    def _remove(self, original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dir_fd") is None and not kwargs.get("ignore_errors"):
            self.note("removes", path)
        with self.unseen():
            return original(path, *args, **kwargs)

    def _link(self, original: Callable[..., Any], src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
        self.note("writes", dst)
        return original(src, dst, *args, **kwargs)

    def _look_for(self, original: Callable[..., bool], path: Any, *args: Any, **kwargs: Any) -> bool:
        if not sites.is_plumbing(sys._getframe(2).f_code.co_filename) and len(self._looked_for) < _MOST_ACCESSES:
            self._looked_for.add(self.real(path))
        return original(path, *args, **kwargs)

    def _wait(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._waits += threading.current_thread() is threading.main_thread()
        return original(*args, **kwargs)

    def _note_collective(self, call: CollectiveCall) -> None:
        if call.name not in ("send", "recv") and dist.is_initialized() and call.group.size() == dist.get_world_size():
            self._barriers, self._waits = self._barriers + 1, 0
            self._looked_for.clear()
        else:
            self._waits += 1


def _asking_site() -> sites.Site:
    """The line that asks for a file, and not the one in a library of file formats that opens it."""
    frame = sys._getframe()
    while frame.f_back and (sites.is_plumbing(name := frame.f_code.co_filename) or "/safetensors/" in name):
        frame = frame.f_back
    return frame.f_code, frame.f_lasti
