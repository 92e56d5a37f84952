"""The managed memory of bitsandbytes' paged optimizers.

As on a real machine, a paged tensor is a CPU tensor to torch and takes none of a GPU's memory, and only the
optimizer's kernels can use it together with tensors on a GPU.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from samestep.records import changes
from samestep.virtual.core import labels
from samestep.virtual.core.labels import Tensor


def _get_paged(*shape: int, dtype: Any = torch.float32, device: Any = None) -> Tensor:
    changes.note("The paged optimizer's state stayed in ordinary memory, and was never moved.")
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    tensor.is_paged, tensor.page_deviceid = True, getattr(device, "index", 0)
    return tensor


def _seen_from_gpu(value: Any, gradient: Tensor) -> Any:
    """Return a paged tensor's memory as a tensor on the gradient's device, and anything else as it is."""
    if not getattr(value, "is_paged", False):
        return value
    alias = torch.from_numpy(value.numpy())
    labels.storage_of(alias).virtual_label = labels.Label(labels.device_of(gradient), None)
    return alias


def _reaching_pages(update: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(update)
    def update_pages(name: str, gradient: Tensor, *args: Any, **kwargs: Any) -> Any:
        kwargs = {key: _seen_from_gpu(value, gradient) for key, value in kwargs.items()}
        return update(name, gradient, *(_seen_from_gpu(value, gradient) for value in args), **kwargs)

    return update_pages


def stand_in(functional: ModuleType) -> None:
    updates = ("optimizer_update_32bit", "optimizer_update_8bit_blockwise")
    vars(functional).update(
        {name: _reaching_pages(getattr(functional, name)) for name in updates},
        get_paged=_get_paged,
        prefetch_tensor=lambda tensor, to_cpu=False: None,
        fill=lambda tensor, value, device=None, prefetch=True: tensor.fill_(value),
    )
