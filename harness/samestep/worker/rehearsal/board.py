"""How the processes of a rehearsal tell the controller what they did, and agree without any collective."""

from __future__ import annotations

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any

from samestep.records import codec
from samestep.records.timeline import TIMELINE_SUFFIX, Entry
from samestep.virtual.core import sites
from samestep.worker.observe.steps import Steps

_LONGEST_WAIT_SECONDS = 15.0
_sleep = time.sleep  # the script's own waits are counted, and these are not


class Board:
    def __init__(self, folder: Path, steps: Steps, *, is_first_stage: bool) -> None:
        self.folder, self.rank, self.is_first_stage = folder, steps.note_rank, is_first_stage
        self._steps = steps
        #: A framework has been told to end after a few steps.
        self.has_planned_end = False
        self._noted: set[object] = set()

    @property
    def step(self) -> int:
        """The number of optimizer steps that this process has taken."""
        return self._steps.updates

    @property
    def is_waiting(self) -> bool:
        return self._steps.passes.is_waiting

    def is_from_before(self, path: Any) -> bool:
        """Whether a file is there, and has not changed since the run began. Its job was written just before that."""
        return Path(path).exists() and Path(path).stat().st_mtime < (self.folder.parent / "job.json").stat().st_mtime

    def write(self, kind: Any, *, step: int | None = None, site: sites.Site | None = None, **facts: Any) -> None:
        facts |= {"location": sites.site_location(site), "source": sites.site_source(site)} if site else {}
        entry = Entry(kind, self.rank(), self.step if step is None else step, self.is_first_stage, **facts)
        file = os.open(self.folder / f"{os.getpid()}{TIMELINE_SUFFIX}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.write(file, f"{codec.dumps(entry)}\n".encode())
        os.close(file)

    def write_once(self, kind: Any) -> None:
        if kind not in self._noted:
            self._noted.add(kind)
            self.write(kind)

    def propose(self, name: str, value: Any) -> Any:
        """Return what the first rank to make a proposal of this name has proposed."""
        draft = self._path(f"{name}-by-{os.getpid()}")
        draft.write_text(json.dumps(value))
        with contextlib.suppress(FileExistsError):
            self._path(name).hardlink_to(draft)
        draft.unlink()
        return self.agreed(name)

    def agreed(self, name: str) -> Any:
        return json.loads(self._path(name).read_text()) if self._path(name).exists() else None

    def wait_for(self, *names: str) -> bool:
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        while not (is_there := all(self._path(name).exists() for name in names)) and time.monotonic() < deadline:
            _sleep(0.005)
        return is_there

    def _path(self, name: str) -> Path:
        """The ranks of a later stage are told from those of other stages by their launcher."""
        return self.folder / f"agreed-{0 if self.is_first_stage else os.getppid()}-{name}"
