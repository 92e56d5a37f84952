"""Runs on disk. Each is made once, however many cases, xdist workers and sessions need it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import filelock

import samestep
from samestep.checks.run import FinishedRun
from samestep.host.cache import cache_folder, keep_in_use
from samestep.launch.environment import environment_state
from samestep.records import codec
from samestep.records.events import Outcome
from samestep.records.job import Command, Job, RunFolder
from samestep.records.source import file_state
from samestep.stacks.stack import Stack

_MAX_BYTES = 1 << 30
#: Runs younger than this are never removed: another session may be reading them.
_IN_USE_SECONDS = 6 * 3600
#: Sizing a full cache takes as long as a case.
_PRUNE_SECONDS = 3600


@dataclass(frozen=True)
class StoredRun:
    """Says where the run of a job lies, which session made it, and how it ended."""

    folder: str
    session: str
    outcome: Outcome


Execute = Callable[[RunFolder], Outcome]


class RunStore:
    """Gives a session the run of each job, from the cache if a stored one still holds."""

    def __init__(self, session: str, *, use_stored: bool) -> None:
        self._session = session
        self._use_stored = use_stored

    def get(self, stack: Stack, job: Job, launcher: str, execute: Execute) -> FinishedRun:
        root = cache_folder("runs")
        keep_in_use(root)
        if isinstance(job.workload, Command):
            return _make(root, job, execute)  # nobody knows all that a command reads
        key = _key(stack, job, launcher)
        entry = root / f"{key}.json"
        with filelock.FileLock(root / f"{key}.lock"):
            if stored := self._stored(entry, job):
                return stored
            run = _make(root, job, execute)
            codec.write(entry, StoredRun(run.folder.path.name, self._session, run.outcome))
            return run

    def _stored(self, entry: Path, job: Job) -> FinishedRun | None:
        try:
            stored = codec.read(StoredRun, entry)
            is_ours, outcome = stored.session == self._session, stored.outcome
            if not (is_ours or self._use_stored):
                return None
            run = FinishedRun.read(job, RunFolder(entry.parent / stored.folder), outcome, not is_ours)
            sources = {source for trace in run.traces for source in trace.sources.items()}
            # A run that failed is tried again: the cause may have been the machine's.
            is_current = outcome.completed or (is_ours and run.failure is not None and run.failure.check != "timeout")
            if not is_current or any(_changed(path, state, outcome.imported_at) for path, state in sources):
                return None
            run.folder.path.touch()
        except (OSError, ValueError, TypeError, KeyError, AttributeError):
            return None  # missing or damaged, so it is run again
        return run


def _make(root: Path, job: Job, execute: Execute) -> FinishedRun:
    folder = RunFolder(root / uuid.uuid4().hex[:12])
    try:
        outcome = execute(folder)
    except BaseException:
        shutil.rmtree(folder.path, ignore_errors=True)
        raise
    return FinishedRun.read(job, folder, outcome)


def prune_runs() -> None:
    """Remove the runs that were used longest ago, down to the size limit."""
    root, used = cache_folder("runs"), 0
    with contextlib.suppress(OSError):  # another session may be pruning too
        marker = root / "pruned"
        if marker.exists() and time.time() - marker.stat().st_mtime < _PRUNE_SECONDS:
            return
        marker.touch()
        folders = [entry for entry in root.iterdir() if entry.is_dir()]
        for folder in sorted(folders, key=lambda entry: entry.stat().st_mtime, reverse=True):
            used += sum(file.stat().st_size for file in folder.rglob("*"))
            if used > _MAX_BYTES and time.time() - folder.stat().st_mtime > _IN_USE_SECONDS:
                shutil.rmtree(folder, ignore_errors=True)


def _changed(path: str, state: str, since: float) -> bool:
    """The state was noted as the run ended, so an edit during the run shows only in the time."""
    return file_state(path) != state or (Path(path).exists() and Path(path).stat().st_ctime >= since)


def _key(stack: Stack, job: Job, launcher: str) -> str:
    code = [_tree_state(folder) for folder in (Path(samestep.__file__).parent, *stack.folders.values())]
    parts = [codec.dumps(job), launcher, str(stack.python), sorted(stack.packages.items()), code, environment_state()]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


@functools.cache
def _tree_state(folder: Path) -> str:
    """Changes with any Python file in the folder. People edit installed libraries while they hunt a bug."""
    digest = hashlib.sha256()
    for parent, children, names in os.walk(folder):
        children[:] = sorted(child for child in children if child not in ("__pycache__", "include"))
        for name in sorted(name for name in names if name.endswith(".py")):
            digest.update(f"{parent}/{name} {file_state(f'{parent}/{name}')}".encode())
    return digest.hexdigest()
