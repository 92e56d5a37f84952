"""How much this machine can run at once."""

from __future__ import annotations

import contextlib
import math
import os
from pathlib import Path

import psutil

from samestep.launch.gpus import real_gpus

#: The memory of a rank that has imported the stack by itself. A forked rank takes about half.
_RANK_BYTES = 1 << 30
#: A usual case has two ranks, and may need a fork server of its own.
_USUAL_RANKS = 2
_CASE_BYTES = (_USUAL_RANKS + 1) * _RANK_BYTES
#: Ranks mostly wait for each other, so they can share a core. With more than this, they would run into timeouts.
_RANKS_PER_CORE = 4
#: One fork server starts the ranks of all cases, and cannot keep up with more cases than this.
_MOST_CASES = 8
_CONTROL_GROUP = Path("/sys/fs/cgroup")


def cores() -> int:
    """Return the number of cores that this process may use, heeding the limits of a container or a cluster job."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # the container sets no limit
        quota, period = map(int, (_CONTROL_GROUP / "cpu.max").read_text().split())
        count = min(count, math.ceil(quota / period))
    return count


def memory_bytes() -> int:
    total = int(psutil.virtual_memory().total)
    with contextlib.suppress(OSError, ValueError):
        total = min(total, int((_CONTROL_GROUP / "memory.max").read_text()))
    return total


def ranks_at_once() -> int:
    return max(1, min(_RANKS_PER_CORE * cores(), memory_bytes() // _RANK_BYTES))


def cases_at_once(devices: str) -> int:
    """Return how many cases fit at once. A case gets one core, since its ranks mostly wait for each other."""
    limits = [_MOST_CASES, cores(), memory_bytes() // _CASE_BYTES]
    if devices != "virtual" and (gpus := len(real_gpus())):
        limits.append(gpus // _USUAL_RANKS)
    return max(1, min(limits))
