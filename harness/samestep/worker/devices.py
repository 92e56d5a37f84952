"""Setting up the devices of a process."""

from __future__ import annotations

from samestep import virtual
from samestep.worker import loopback


def prepare(devices: str, gpus: int) -> None:
    """Call before any library but torch is imported: they ask about CUDA as they load."""
    if devices == "virtual":
        virtual.install(gpus)
    loopback.confine_stores()


def require_gpus(count: int) -> None:
    """The libraries would otherwise train on the CPU without a word."""
    import torch

    found = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if found < count:
        raise RuntimeError(f"torch finds no GPU {found}, although nvidia-smi lists it; do the driver and torch fit?")
