"""Virtual CUDA devices on the CPU.

Tensors stay CPU tensors with real values, and each storage carries a label that names its device (`labels`).
Patched entry points report and set labels (`tensors`, `factories`, `storages`). A dispatch mode passes them on
(`dispatch`) and applies CUDA's rules (`rules`). Ranks are real processes, and gloo stands in for NCCL (`nccl`).

Importing this package patches nothing and does not import torch.
"""

from __future__ import annotations

import importlib

from samestep.virtual.violations import finding_for, recorded_findings

__all__ = ["finding_for", "install", "is_installed", "recorded_findings", "set_device_count"]

_PARTS = (
    "devices",
    "cuda_api",
    "streams",
    "memory",
    "generators",
    "storages",
    "tensors",
    "factories",
    "host_only",
    "gradients",
    "autocast",
    "sorting",
    "replicas",
    "nccl",
    "libraries",
    "dispatch",
)
_installed = False


def install(count: int, *, keep_going: bool = False) -> None:
    """Give this process `count` virtual GPUs. Call it before importing any library that asks for CUDA.

    With `keep_going`, a broken rule is recorded (see `recorded_findings`) instead of raised.
    A second call only changes the two settings. The process can be forked afterwards.
    """
    global _installed
    from samestep.virtual import libraries, violations

    libraries.prepare()
    set_device_count(count)
    violations.keep_going = keep_going
    if not _installed:
        _installed = True
        # Every part is imported before any is applied, so that each sees torch's own functions.
        for part in [importlib.import_module(f"{__name__}.{name}") for name in _PARTS]:
            part.install()


def is_installed() -> bool:
    return _installed


def set_device_count(count: int) -> None:
    """Start afresh with `count` devices, as a process that has not used CUDA yet."""
    from samestep.virtual import devices

    devices.reset(count)
