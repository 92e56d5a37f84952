"""Hollow tensors have their real size and no values, so that a model of any size runs in little memory.

Their storage is allocated and never written, so the kernel gives it no pages. While `is_on`, every large floating-point
tensor is hollow, and so is any other large one that was computed from a hollow one. Token ids and masks stay real.
"""

from __future__ import annotations

import mmap
from collections.abc import Sequence
from typing import Any

import torch

from samestep.virtual.core.labels import Tensor, storage_of

#: The bytes from which a storage counts as large.
LARGE = 128 << 10
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)
_empty_strided = torch.ops.aten.empty_strided.default._op
_frombuffer, _CPU = torch.frombuffer, torch.device("cpu")

is_on = False
#: What was assumed where memory depends on values, as sentences.
assumptions: dict[str, None] = {}


def is_hollow(tensor: Tensor) -> bool:
    if not is_on or tensor.layout is not torch.strided:
        return False
    storage = storage_of(tensor)
    return storage.nbytes() >= LARGE and (tensor.dtype.is_floating_point or hasattr(storage, "is_hollow"))


def declare(tensor: Tensor) -> None:
    """Say that a tensor got values which were not computed. A small one keeps those that it has."""
    if tensor.layout is torch.strided and (storage := storage_of(tensor)).nbytes() >= LARGE:
        storage.is_hollow = True


def make(shape: Sequence[int], strides: Sequence[int], dtype: Any) -> Tensor:
    """Return a hollow tensor, or zeros if it is small. Call it where the virtual devices do not look."""
    try:
        tensor = _empty_strided(shape, strides, dtype=dtype, device=_CPU)
    except RuntimeError:  # the kernel promises no more than its memory in one piece, unless it is asked not to reserve
        size = (1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))) * dtype.itemsize
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
        tensor = _empty_strided((0,), (1,), dtype=dtype, device=_CPU)
        with torch._C.DisableTorchFunction():
            torch.ops.aten.set_.source_Storage_storage_offset(
                tensor, storage_of(_frombuffer(pages, dtype=dtype)), 0, shape, strides
            )
    if (storage := storage_of(tensor)).nbytes() < LARGE:
        return tensor.zero_()
    storage.is_hollow = True
    return tensor


def assume(sentence: str) -> None:
    assumptions[sentence] = None
