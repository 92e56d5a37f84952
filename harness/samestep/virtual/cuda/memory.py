"""Memory figures. Each device reports a fixed capacity, which nothing enforces, and the bytes of its live tensors."""

from __future__ import annotations

import collections
from typing import Any

import torch

from samestep.virtual.core import devices, labels, patching
from samestep.virtual.core.known_devices import CUDA

CAPACITY = 80 << 30
_BLOCK = 512  # CUDA's allocator rounds every size up to this

_peaks: dict[int, int] = collections.defaultdict(int)


def _allocated(device: Any = None) -> int:
    wanted = CUDA[devices.index_of(device)]
    storages = (reference() for reference in list(labels.live.values()))
    sizes = (storage.nbytes() for storage in storages if storage is not None and storage.virtual_label.device is wanted)
    return sum(-(-size // _BLOCK) * _BLOCK for size in sizes)


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _stats(device: Any = None) -> dict[str, Any]:
    index, now = devices.index_of(device), _allocated(device)
    _peaks[index] = max(_peaks[index], now)
    figures = {"all": {"current": now, "peak": _peaks[index], "allocated": _peaks[index], "freed": _peaks[index] - now}}
    counters = dict.fromkeys(["num_alloc_retries", "num_ooms"], 0)
    return {
        **dict.fromkeys(["allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes"], figures),
        **counters,
    }


def _reset_peak(device: Any = None) -> None:
    _peaks.pop(devices.index_of(device), None)


def _free_and_total(device: Any = None) -> tuple[int, int]:
    return CAPACITY - _allocated(device), CAPACITY


def install() -> None:
    functions = {
        "memory_stats_as_nested_dict": _stats,
        "mem_get_info": _free_and_total,
        "memory_summary": lambda device=None, abbreviated=False: f"Virtual GPU: {_allocated(device)} bytes allocated",
        "memory_snapshot": lambda *args, **kwargs: [],
        "get_allocator_backend": lambda: "native",
        "reset_peak_memory_stats": _reset_peak,
        **dict.fromkeys(["empty_cache", "reset_accumulated_memory_stats", "set_per_process_memory_fraction"], _nothing),
    }
    patching.replace(torch.cuda, functions)
    patching.replace(torch.cuda.memory, dict.fromkeys(["_record_memory_history", "_set_allocator_settings"], _nothing))
    bindings = {
        "isAllocatorInitialized": lambda: True,
        "getDeviceStats": _stats,
        "getMemoryInfo": _free_and_total,
        "resetPeakStats": _reset_peak,
        **dict.fromkeys(["emptyCache", "emptyHostCache", "resetAccumulatedStats", "setAllocatorSettings"], _nothing),
    }
    for name, binding in bindings.items():
        if hasattr(torch._C, f"_accelerator_{name}"):
            setattr(torch._C, f"_accelerator_{name}", binding)
