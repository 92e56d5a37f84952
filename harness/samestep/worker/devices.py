"""Setting up the devices of a process."""

from __future__ import annotations

from samestep import virtual
from samestep.worker import loopback


def prepare(devices: str, gpus: int) -> None:
    """Call before any library but torch is imported: they ask about CUDA as they load."""
    if devices == "virtual":
        virtual.install(gpus)
    loopback.confine_stores()
