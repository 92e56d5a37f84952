"""What `torch.cuda` and `torch.accelerator` say about the devices."""

from __future__ import annotations

import uuid
from dataclasses import dataclass
from typing import Any

import torch

from samestep.virtual.core import devices, ledger, patching
from samestep.virtual.core.known_devices import CUDA

_CUDA_VERSION = "12.8"


@dataclass(frozen=True)
class DeviceProperties:
    """The properties of a virtual GPU. They copy the A100, the oldest GPU on which libraries use bf16."""

    uuid: uuid.UUID
    total_memory: int
    name: str = "Virtual GPU"
    major: int = 8
    minor: int = 0
    multi_processor_count: int = 108
    max_threads_per_multi_processor: int = 2048
    regs_per_multiprocessor: int = 65536
    shared_memory_per_block: int = 48 << 10
    shared_memory_per_block_optin: int = 163 << 10
    shared_memory_per_multiprocessor: int = 164 << 10
    L2_cache_size: int = 40 << 20
    max_threads_per_block: int = 1024
    clock_rate: int = 1_410_000
    memory_clock_rate: int = 1_593_000
    memory_bus_width: int = 5120
    pci_bus_id: int = 0
    pci_device_id: int = 0
    pci_domain_id: int = 0
    warp_size: int = 32
    xcc_count: int | None = None
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    gcnArchName: str = "Virtual GPU"


def _properties(device: Any = None) -> DeviceProperties:
    index = devices.index_of(device)
    if not 0 <= index < devices.count():
        raise AssertionError("Invalid device id")
    name = devices.name_on_machine(index)
    number = int(name) if name.isdecimal() else index
    return DeviceProperties(uuid.UUID(int=number + 1), ledger.accounts[CUDA[index]].capacity, pci_bus_id=index)


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _accelerator(*args: Any, **kwargs: Any) -> Any:
    return devices.parse("cuda" if devices.count() else "cpu")


class _Cuda(type(torch.cuda)):  # type: ignore[misc]
    """The class of `torch.cuda`. Checkpointing saves the GPU's random state only if `_initialized` is true."""

    @property
    def _initialized(self) -> bool:
        return devices.is_initialized()


def _install_cuda() -> None:
    functions = {
        "is_available": lambda: devices.count() > 0,
        "device_count": devices.count,
        "init": devices.initialize,
        "_lazy_init": _nothing,  # C++ calls this one whenever it parses a CUDA device, before the mode can step in
        "is_initialized": devices.is_initialized,
        "_is_in_bad_fork": devices.is_in_bad_fork,
        "current_device": devices.current,
        "set_device": lambda device: devices.select(devices.index_of(device)),
        "_exchange_device": devices.exchange,
        "_maybe_exchange_device": devices.exchange,
        "get_device_properties": _properties,
        "get_arch_list": lambda: ["sm_80"],
        "is_bf16_supported": lambda including_emulation=True: True,
        "is_tf32_supported": lambda: True,
        "can_device_access_peer": lambda device, peer_device: devices.index_of(device) != devices.index_of(peer_device),
        "is_current_stream_capturing": lambda: False,
        "get_sync_debug_mode": lambda: 0,
        **dict.fromkeys(["synchronize", "ipc_collect", "set_sync_debug_mode"], _nothing),
        **dict.fromkeys(
            ["utilization", "memory_usage", "temperature", "power_draw", "clock_rate"], lambda device=None: 0
        ),
    }
    patching.replace(torch.cuda, functions)
    torch.cuda.__class__ = _Cuda
    torch._C._cuda_isInBadFork = devices.is_in_bad_fork
    torch._C._cuda_clearCublasWorkspaces = _nothing  # Lightning calls it as it ends
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        setattr(torch.cuda.nvtx, name, _nothing)
    torch.cuda.profiler.start = torch.cuda.profiler.stop = _nothing
    torch.backends.cuda.is_built = lambda: True
    torch.version.cuda = torch.version.cuda or _CUDA_VERSION


def _install_accelerator() -> None:
    torch._C._get_accelerator = _accelerator
    bindings = {
        "getAccelerator": lambda: devices.parse("cuda"),
        "deviceCount": devices.count,
        "getDeviceIndex": devices.current,
        "setDeviceIndex": devices.select,
        "exchangeDevice": devices.exchange,
        "maybeExchangeDevice": devices.exchange,
        "synchronizeDevice": _nothing,
    }
    for name, binding in bindings.items():
        if hasattr(torch._C, f"_accelerator_{name}"):
            setattr(torch._C, f"_accelerator_{name}", binding)


def _hide_mps() -> None:
    """Libraries prefer a Mac's own GPU to CUDA."""
    torch._C._has_mps = False
    torch._C._mps_is_available = lambda: False
    torch.backends.mps.is_available.cache_clear()


def install() -> None:
    _hide_mps()
    _install_cuda()
    _install_accelerator()
