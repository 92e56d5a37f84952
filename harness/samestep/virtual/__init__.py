"""Virtual CUDA devices on the CPU.

Tensors stay CPU tensors with real values, and each storage carries a label that names its device.
Each folder imports only the folders above it in this list:

    core         keeps the devices and the labels, and reports broken rules
    tensor       patches the methods and factories that read or set a tensor's device
    cuda         replaces `torch.cuda`: properties, streams, memory and random numbers
    ops          sees every operator, applies CUDA's rules to it and labels its results
    distributed  lets gloo stand in for NCCL between ranks, which are real processes
    stand_ins    replaces or refuses the compiled GPU code of libraries

Importing this package patches nothing and does not import torch.
"""

from __future__ import annotations

import ctypes
import importlib
import sys

from samestep.virtual.core.violations import finding_for, recorded_findings

__all__ = [
    "finding_for",
    "install",
    "is_installed",
    "make_hollow",
    "peak_bytes",
    "recorded_findings",
    "set_device_count",
]

_PARTS = (
    "core.devices",
    "cuda.cuda_api",
    "cuda.runtime",
    "cuda.streams",
    "cuda.memory",
    "cuda.generators",
    "tensor.fakes",
    "tensor.storages",
    "tensor.tensors",
    "tensor.factories",
    "tensor.hidden_checks",
    "tensor.gradients",
    "ops.autocast",
    "ops.attention",
    "ops.higher_order",
    "ops.sorting",
    "cuda.replicas",
    "distributed.nccl",
    "stand_ins.libraries",
    "ops.dispatch",
)
_PR_SET_THP_DISABLE = 41
_installed = False


def install(count: int, *, keep_going: bool = False, gpu_memory: int | None = None) -> None:
    """Give this process `count` virtual GPUs. Call it before importing any library that asks for CUDA.

    With `keep_going`, a broken rule is recorded (see `recorded_findings`) instead of raised.
    `gpu_memory` is the capacity of each GPU in bytes, and 80 GiB by default.
    A second call only changes the settings. The process can be forked afterwards.
    """
    global _installed
    from samestep.virtual.core import violations
    from samestep.virtual.stand_ins import libraries

    libraries.prepare()
    # After the preparations, and by itself: under `exec` and `check`, importing torch calls this function again.
    importlib.import_module("torch")
    from samestep.virtual.core import ledger

    ledger.reset(ledger.DEFAULT_CAPACITY if gpu_memory is None else gpu_memory)
    set_device_count(count)
    violations.keep_going = keep_going
    if not _installed:
        _installed = True
        # Every part is imported before any is applied, so that each sees torch's own functions.
        for part in [importlib.import_module(f"{__name__}.{name}") for name in _PARTS]:
            part.install()


def make_hollow(allowance: int = 0) -> None:
    """From now on, large tensors have no values and take no memory, and CUDA's caching allocator is modelled.

    Each GPU loses `allowance` bytes to what lies outside torch's allocator.
    """
    from samestep.virtual.core import allocator, hollow, ledger
    from samestep.virtual.ops import dispatch
    from samestep.virtual.tensor import hollow_files

    hollow.is_on, ledger.host = True, ledger.Account(-1)
    ledger.host.start(sys.maxsize)
    for account in ledger.accounts.values():
        account.limit = max(account.capacity - allowance, 0)
        account.allocator = allocator.CachingAllocator(account.limit)
    dispatch.forget_operators()
    hollow_files.install()
    if sys.platform == "linux":  # or the few bytes that malloc writes before each tensor would take a huge page
        ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)


def is_installed() -> bool:
    """Return whether `install` has been called in this process."""
    return _installed


def set_device_count(count: int) -> None:
    """Start afresh with `count` devices, as a process that has not used CUDA yet."""
    from samestep.virtual.core import devices, ledger

    devices.reset(count)
    ledger.reset()


def peak_bytes() -> list[int]:
    """Return the most bytes that this process has held on each visible GPU, whatever peaks the program has reset."""
    from samestep.virtual.core import devices, ledger

    return [account.highest_peak for account in ledger.accounts.values()][: devices.count()]
