"""The memory functions of `torch.cuda` and `torch.accelerator`, answered from the ledger.

Only a run at full size models the cache. In others each block is a segment, so reserved memory is allocated memory.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from samestep.virtual.core import devices, ledger, patching
from samestep.virtual.core.known_devices import CUDA

_BYTES = ("allocated_bytes", "active_bytes", "requested_bytes")
_BLOCKS = ("allocation", "segment", "active")
_COUNTERS = ("num_alloc_retries", "num_sync_all_streams", "num_oom_rejections")
_FIGURES = ("current", "peak", "allocated", "freed")


def _account(device: Any = None) -> ledger.Account:
    return ledger.accounts[CUDA[devices.index_of(device)]]


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _figures(current: int = 0, peak: int = 0, total: int = 0, carried_over: int = 0) -> dict[str, int]:
    return dict(zip(_FIGURES, (current, peak, total, carried_over + total - current), strict=True))


def _stats(device: Any = None) -> dict[str, Any]:
    account = _account(device)
    in_bytes, in_blocks = {}, {}
    for name, pool in account.pools.items():
        old_bytes, old_blocks = account.carried_over[name]
        in_bytes[name] = _figures(pool.bytes, pool.peak_bytes, pool.total_bytes, old_bytes)
        in_blocks[name] = _figures(pool.blocks, pool.peak_blocks, pool.total_blocks, old_blocks)
    reserved = {"all": _figures(account.reserved, account.peak_reserved, account.reserved)} if account.allocator else {}
    return {
        **dict.fromkeys(_BYTES, in_bytes),
        "reserved_bytes": in_bytes | reserved,
        **dict.fromkeys(_BLOCKS, in_blocks),
        **dict.fromkeys(["inactive_split", "inactive_split_bytes"], dict.fromkeys(account.pools, _figures())),
        **dict.fromkeys(["oversize_allocations", "oversize_segments"], _figures()),
        **dict.fromkeys(_COUNTERS, 0),
        "num_ooms": account.failures,
        "num_device_alloc": in_blocks["all"]["allocated"],
        "num_device_free": in_blocks["all"]["freed"],
        "max_split_size": -1,
        "reserved_bytes_by_private_pools": {},
    }


def _free_and_total(device: Any = None) -> tuple[int, int]:
    account = ledger.accounts[devices.cuda(devices.index_of(device))]
    return account.free, account.capacity


def _set_fraction(fraction: float, device: Any = None) -> None:
    if not isinstance(fraction, float):
        raise TypeError("Invalid type for fraction argument, must be `float`")
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
    account = _account(device)
    account.limit = int(fraction * account.capacity)


def _reset_peaks(device: Any = None) -> None:
    _account(device).reset_peaks()


def _reset_totals(device: Any = None) -> None:
    _account(device).reset_totals()


def _empty_cache() -> None:
    for account in ledger.accounts.values():
        account.empty_cache()


def _configure(settings: str) -> None:
    for account in ledger.accounts.values():
        if account.allocator:
            account.allocator.configure(settings)


def install() -> None:
    functions = {
        "memory_stats_as_nested_dict": _stats,
        "mem_get_info": _free_and_total,
        "device_memory_used": lambda device=None: _account(device).all.bytes,
        "memory_snapshot": lambda *args, **kwargs: [],
        "get_allocator_backend": lambda: "native",
        "reset_peak_memory_stats": _reset_peaks,
        "reset_accumulated_memory_stats": _reset_totals,
        "set_per_process_memory_fraction": _set_fraction,
        "get_per_process_memory_fraction": lambda device=None: _account(device).limit / _account(device).capacity,
        "caching_allocator_disabled": contextlib.nullcontext,
        "host_memory_stats_as_nested_dict": dict,  # pinned memory is not counted
        **dict.fromkeys(["reset_accumulated_host_memory_stats", "reset_peak_host_memory_stats"], _nothing),
        "empty_cache": _empty_cache,
        "caching_allocator_enable": _nothing,
    }
    patching.replace(torch.cuda, functions)
    patching.replace(torch.cuda.memory, {"_record_memory_history": _nothing, "_set_allocator_settings": _configure})
    patching.replace(torch.cuda.memory, {"_snapshot": lambda *args, **kwargs: {"segments": [], "device_traces": []}})
    bindings = {
        "isAllocatorInitialized": lambda: True,
        "getDeviceStats": _stats,
        "getMemoryInfo": _free_and_total,
        "resetPeakStats": _reset_peaks,
        "resetAccumulatedStats": _reset_totals,
        "emptyCache": _empty_cache,
        "emptyHostCache": _nothing,
        "setAllocatorSettings": _configure,
    }
    for name, binding in bindings.items():
        if hasattr(torch._C, f"_accelerator_{name}"):
            setattr(torch._C, f"_accelerator_{name}", binding)
