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
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import filelock

import samestep
from samestep.checks.run import FinishedRun
from samestep.errors import CannotRun
from samestep.host.cache import cache_folder, keep_in_use, try_exclusive_use
from samestep.launch.environment import environment_state
from samestep.records import codec
from samestep.records.events import Outcome
from samestep.records.job import Job, RunFolder
from samestep.records.script import Script
from samestep.records.source import file_state
from samestep.stacks.stack import Stack

_MAX_BYTES = 1 << 30
#: Runs younger than this keep their logs, and another session may be reading them.
_RECENT_SECONDS = 6 * 3600
#: Sizing a full cache takes as long as a case.
_PRUNE_SECONDS = 600
_TENSOR_SUFFIXES = (".safetensors", ".pt", ".bin", ".distcp")


@dataclass(frozen=True)
class StoredRun:
    """Says where the run of a job lies, which session made it, and how it ended."""

    folder: str
    session: str
    outcome: Outcome
    #: Of each file that a check or a further run may read.
    checksums: dict[str, int]


Execute = Callable[[RunFolder], Outcome]


class RunStore:
    """Gives a session the run of each job, from the cache if a stored one still holds.

    Any run is shared within its session. A later session gets only those whose inputs are all known.
    """

    def __init__(self, session: str, *, use_stored: bool) -> None:
        self._session = session
        self._use_stored = use_stored
        self._tree_state = functools.cache(_tree_state)
        self._functions_since = 0

    def forget_functions(self) -> None:
        """Run users' functions afresh from now on, because the caller may have changed what they read."""
        self._functions_since = time.time_ns()

    @functools.cached_property
    def _root(self) -> Path:
        prune_runs()  # first, since the cache is not idle once this process uses it
        keep_in_use(root := cache_folder("runs"))
        return root

    def get(self, stack: Stack, job: Job, launcher: str, execute: Execute) -> FinishedRun:
        root = self._root
        if not isinstance(job.workload, Script):
            return _make(root, job, execute)  # nobody knows all that a command reads
        key = _key(stack, job, launcher, self._tree_state)
        entry = root / f"{key}.json"
        with filelock.FileLock(root / f"{key}.lock"):
            if stored := self._stored(entry, stack, job):
                return stored
            run = _make(root, job, execute)
            codec.write(entry, StoredRun(run.folder.path.name, self._owner(job), run.outcome, _checksums(run.folder)))
            return run

    def _owner(self, job: Job) -> str:
        return self._session if job.training.is_built_in else f"{self._session} {self._functions_since}"

    def _stored(self, entry: Path, stack: Stack, job: Job) -> FinishedRun | None:
        try:
            stored = codec.read(StoredRun, entry)
            is_ours, outcome = stored.session == self._owner(job), stored.outcome
            folder, may_reuse = (
                RunFolder(entry.parent / stored.folder),
                self._use_stored and _has_known_inputs(stack, job),
            )
            if not (is_ours or may_reuse) or not stored.checksums.items() <= _checksums(folder).items():
                return None
            run = FinishedRun.read(job, folder, outcome, not is_ours)
            sources = {source for recording in run.recordings for source in recording.sources.items()}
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
    except BaseException as error:
        # The user has been told where a command's output will be, and it may be all that explains the error.
        keeps_log = isinstance(error, CannotRun) and not isinstance(job.workload, Script)
        output = folder.launcher_log.read_bytes() if keeps_log and folder.launcher_log.exists() else b""
        shutil.rmtree(folder.path, ignore_errors=True)
        if output:
            folder.path.mkdir(mode=0o700, exist_ok=True)
            folder.launcher_log.write_bytes(output)
        raise
    return FinishedRun.read(job, folder, outcome)


def prune_runs() -> None:
    """Bring the stored runs down to the size limit, starting with those that were used longest ago.

    A recent run loses only its tensors, since a report points to its logs, and only while no process runs cases.
    """
    root, used = cache_folder("runs"), 0
    with contextlib.suppress(OSError), try_exclusive_use(root) as is_idle:  # another session may be pruning too
        marker = root / "pruned"
        if marker.exists() and time.time() - marker.stat().st_mtime < _PRUNE_SECONDS:
            return
        marker.touch()
        for entry in sorted(root.iterdir(), key=lambda entry: entry.stat().st_mtime, reverse=True):
            files, is_old = list(entry.rglob("*")), time.time() - entry.stat().st_mtime > _RECENT_SECONDS
            used += sum(file.lstat().st_size for file in files)
            if used > _MAX_BYTES and is_old:
                (shutil.rmtree if entry.is_dir() else os.unlink)(entry)
            elif used > _MAX_BYTES and is_idle:
                for file in (file for file in files if file.suffix in _TENSOR_SUFFIXES and file.is_file()):
                    file.unlink()


def _changed(path: str, state: str, since: float) -> bool:
    """The state was noted as the run ended, so an edit during the run shows only in the time."""
    return file_state(path) != state or (Path(path).exists() and Path(path).stat().st_ctime >= since)


def _has_known_inputs(stack: Stack, job: Job) -> bool:
    """Whether the key covers all that the run can read. Users' code, a path or a hub id can lead anywhere."""
    settings = codec.dumps(job.with_workload(task_input={}).workload)
    return job.training.is_built_in and not stack.has_own_code and "/" not in settings


def _checksums(folder: RunFolder) -> dict[str, int]:
    """A file can keep its size and its format, and still have lost blocks in a crash of the machine."""
    files = (file for file in folder.path.rglob("*") if file.suffix != ".log" and file.is_file())
    # The fork server may report a rank's exit after the run is over, and no check reads the events.
    kept = (file for file in files if file != folder.events)
    return {str(file.relative_to(folder.path)): zlib.crc32(file.read_bytes()) for file in kept}


def _key(stack: Stack, job: Job, launcher: str, tree_state: Callable[[Path], str]) -> str:
    code = [tree_state(folder) for folder in (Path(samestep.__file__).parent, *stack.sites)]
    parts = [codec.dumps(job), launcher, str(stack.python), sorted(stack.packages.items()), code, environment_state()]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


def _tree_state(folder: Path) -> str:
    """Changes with any file in the folder. People edit installed packages while they hunt a bug."""
    digest = hashlib.sha256()
    for parent, children, names in os.walk(folder):
        children[:] = sorted(child for child in children if child not in ("__pycache__", "include"))
        for name in sorted(names):
            digest.update(os.fsencode(f"{parent}/{name} {file_state(f'{parent}/{name}')}"))
    return digest.hexdigest()
