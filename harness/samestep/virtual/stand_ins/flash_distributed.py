"""The collectives with gradients that `flash_attn.utils.distributed` offers. Each works along the first axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from samestep.virtual.core.labels import Tensor

__all__ = ["all_gather", "all_gather_raw", "all_reduce", "all_reduce_raw", "reduce_scatter", "reduce_scatter_raw"]


def all_gather_raw(input_: Tensor, process_group: Any, async_op: bool = False) -> tuple[Tensor, Any]:
    whole = input_.new_empty(len(input_) * dist.get_world_size(process_group), *input_.shape[1:])
    return whole, dist.all_gather_into_tensor(whole, input_.contiguous(), process_group, async_op)


def reduce_scatter_raw(input_: Tensor, process_group: Any, async_op: bool = False) -> tuple[Tensor, Any]:
    part = input_.new_empty(len(input_) // dist.get_world_size(process_group), *input_.shape[1:])
    return part, dist.reduce_scatter_tensor(part, input_.contiguous(), group=process_group, async_op=async_op)


def all_reduce_raw(input_: Tensor, process_group: Any, async_op: bool = False) -> tuple[Tensor, Any]:
    summed = input_.contiguous()
    return summed, dist.all_reduce(summed, group=process_group, async_op=async_op)


def _differentiable(there: Callable[..., Any], back: Callable[..., Any] | None) -> Any:
    class Collective(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, tensor: Tensor, group: Any) -> Tensor:
            context.group = group
            return there(tensor, group)[0]

        @staticmethod
        def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
            return back(gradient, context.group)[0] if back else gradient, None

    return Collective.apply


all_gather = _differentiable(all_gather_raw, reduce_scatter_raw)
reduce_scatter = _differentiable(reduce_scatter_raw, all_gather_raw)
all_reduce = _differentiable(all_reduce_raw, None)
