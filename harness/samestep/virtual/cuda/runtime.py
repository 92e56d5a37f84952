"""The parts of `torch.cuda` that lead to the CUDA runtime and its libraries. A few work, and the rest are refused."""

from __future__ import annotations

import enum
import functools
from typing import Any

import torch

from samestep.virtual.core import labels, patching
from samestep.virtual.core.refusals import refuse

_NCCL_VERSION = (2, 27, 5)
_CUDNN_VERSION = 91002
#: Each feature, with what to do instead, and with the names in `torch.cuda` that it has in any release.
_REFUSED = {
    ("CUDA graphs", "Turn graph capture off."): (
        "CUDAGraph graph make_graphed_callables graph_pool_handle export_dot export_graph_data"
    ),
    ("A custom allocator or memory pool", "Use the default allocator."): (
        "MemPool MemPoolContext use_mem_pool CUDAPluggableAllocator change_current_allocator LocalizedAllocator"
    ),
    ("Raw device memory", "Allocate a tensor."): "caching_allocator_alloc caching_allocator_delete",
    ("A stream from outside torch", "Use torch.cuda.Stream."): "ExternalStream get_stream_from_external",
    ("A green context", "Use the whole GPU."): "GreenContext execute_on_streams",
    ("A handle of cuBLAS or cuSOLVER", "Use torch's operators."): "current_blas_handle current_solver_handle",
}
#: Each submodule of `torch.cuda` whose functions are all refused, with the feature and what to do instead.
_REFUSED_MODULES = {
    "nccl": ("NCCL between the GPUs of one process", "Use torch.distributed or torch.cuda.comm."),
    "jiterator": ("A jiterator kernel", "Use torch's operators."),
    "tunable": ("TunableOp", "Leave it off."),
    "gds": ("GPUDirect Storage", "Read and write through the CPU."),
}


class _Status(enum.IntEnum):
    success = 0


class _Runtime:
    """A replacement for the module that `torch.cuda.cudart()` returns."""

    cudaError = _Status

    def cudaHostRegister(self, address: int, size: int, flags: int) -> _Status:
        labels.pinned_ranges[address] = range(address, address + size)
        return _Status.success

    def cudaHostUnregister(self, address: int) -> _Status:
        labels.pinned_ranges.pop(address, None)
        return _Status.success

    def cudaProfilerStart(self) -> _Status:
        return _Status.success

    cudaProfilerStop = cudaProfilerStart

    def cudaGetErrorString(self, status: int) -> str:
        return "unknown error" if status else "no error"

    def cudaMemGetInfo(self, index: int) -> Any:
        return torch.cuda.mem_get_info(index)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("cuda"):
            raise AttributeError(name)
        return refuse(f"The CUDA runtime's {name}", "Leave out the code that calls it.")


def _refuse(owner: Any, name: str, refused: Any) -> None:
    """A class stays a class and a function keeps its attributes, because libraries read both at import."""
    original = getattr(owner, name, None)
    if isinstance(original, type):
        getattr(owner, name).__new__ = refused
    elif original is not None:
        patching.replace(owner, {name: functools.wraps(original)(refused)})


def install() -> None:
    runtime = torch.cuda._cudart = _Runtime()
    patching.replace(torch.cuda, {"cudart": lambda: runtime})
    torch.cuda.CudaError.__init__ = lambda error, code: RuntimeError.__init__(error, f"unknown error ({code})")
    for reason, names in _REFUSED.items():
        for name in names.split():
            _refuse(torch.cuda, name, refuse(*reason))
    for name, reason in _REFUSED_MODULES.items():
        module = getattr(torch.cuda, name, None)
        for member, value in list(vars(module).items()) if module else ():
            is_public = not member.startswith("_") or member.startswith("_create")
            if is_public and getattr(value, "__module__", None) == f"torch.cuda.{name}":
                _refuse(module, member, refuse(*reason))
    torch.cuda.tunable.is_enabled = lambda: False
    torch.cuda.nccl.version = lambda: _NCCL_VERSION
    torch.cuda.nccl.is_available = lambda tensors: False  # torch then adds up the copies of one process itself
    if hasattr(torch, "accelerator"):
        _refuse(torch.accelerator, "Graph", refuse("CUDA graphs", "Turn graph capture off."))
    torch.backends.cudnn.is_available = lambda: True
    torch.backends.cudnn.version = lambda: _CUDNN_VERSION
    torch.backends.cudnn.is_acceptable = lambda tensor: False  # recurrent layers would call cuDNN's own operators
