"""Taking turns at GPUs and cores, between threads, xdist workers and separate commands.

A lease is a file lock, so the system frees it however its holder ends.
"""

from __future__ import annotations

import contextlib
import fcntl
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

from samestep.errors import CannotRun
from samestep.host.cache import cache_folder
from samestep.launch.capacity import ranks_at_once
from samestep.launch.gpus import gpu_identities
from samestep.launch.supervisor import Interrupted
from samestep.records.job import Job

_POLL_SECONDS = 0.05


@contextlib.contextmanager
def lease_for(job: Job, stopping: threading.Event) -> Iterator[list[str]]:
    """Wait until there is room for the job's ranks, and yield its GPUs in the form that `Launcher.start` takes."""
    with contextlib.ExitStack() as held:
        if job.layout.devices == "cuda":
            gpus = held.enter_context(lease_gpus(job.layout.gpus_in_all, stopping))
        else:
            gpus = [str(index) for index in range(job.layout.gpus_per_node)] * job.layout.nodes
        slots = {str(index): str(index) for index in range(ranks_at_once())}
        if job.is_observed:  # an unaltered command may run for days, or start samestep itself
            held.enter_context(_lease("rank", slots, min(job.layout.world_size, len(slots)), stopping))
        yield gpus


def lease_gpus(count: int, stopping: threading.Event) -> contextlib.AbstractContextManager[list[str]]:
    identities = gpu_identities()
    if count > len(identities):
        raise CannotRun(f"{count} GPU(s) are needed, and this machine offers {len(identities)}")
    return _lease("gpu", identities, count, stopping)


@contextlib.contextmanager
def _lease(kind: str, identities: Mapping[str, str], count: int, stopping: threading.Event) -> Iterator[list[str]]:
    folder = cache_folder("leases")
    taken: set[str] = set()

    def pause() -> None:
        if stopping.wait(_POLL_SECONDS):
            raise Interrupted

    with contextlib.ExitStack() as held:
        # One job takes locks at a time. Two that each hold half would deadlock, and small jobs would starve large ones.
        with contextlib.ExitStack() as turn:
            while not _try_lock(folder / f"{kind}-queue", turn):
                pause()
            while True:
                for name, identity in identities.items():
                    if len(taken) < count and name not in taken and _try_lock(folder / f"{kind}-{identity}", held):
                        taken.add(name)
                if len(taken) == count:
                    break
                pause()
        yield [name for name in identities if name in taken]


def _try_lock(path: Path, held: contextlib.ExitStack) -> bool:
    file = path.open("a")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return False
    held.enter_context(file)
    return True
