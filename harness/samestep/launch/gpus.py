"""The machine's real GPUs, counted without torch."""

from __future__ import annotations

import functools
import itertools
import os
import subprocess


def real_gpus() -> list[str]:
    """Their names as CUDA_VISIBLE_DEVICES takes them, less those that it hides."""
    count = _installed_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None or not count:
        return [str(index) for index in range(count)]
    # CUDA ignores everything from the first entry that names no device.
    entries = (entry.strip() for entry in visible.split(","))
    return list(
        itertools.takewhile(lambda e: e.startswith(("GPU-", "MIG-")) or (e.isdigit() and int(e) < count), entries)
    )


@functools.cache
def _installed_count() -> int:
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return 0
    return sum(line.startswith("GPU ") for line in listing.splitlines())
