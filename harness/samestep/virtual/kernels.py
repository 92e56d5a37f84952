"""Calls that CUDA's kernels accept and the CPU's do not. Code that sees a CUDA device is entitled to make them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from samestep.virtual import labels
from samestep.virtual.labels import Tensor, TensorBase
from samestep.virtual.operators import Operator

Kernel = Callable[..., Any]


def _integer_histogram(operator: Operator, cpu_kernel: Kernel, values: Tensor, *args: Any, **kwargs: Any) -> Any:
    if values.is_floating_point() or kwargs:
        return cpu_kernel(values, *args, **kwargs)
    return TensorBase.to(cpu_kernel(values.double(), *args), values.dtype)


def _product_with_dtype(operator: Operator, cpu_kernel: Kernel, *args: Any, out: Tensor = None, **kwargs: Any) -> Any:
    *matrices, dtype = args
    product = getattr(torch.ops.aten, operator.name).default(*(matrix.float() for matrix in matrices), **kwargs)
    return TensorBase.to(product, dtype) if out is None else out.resize_(product.shape).copy_(product)


def _softmax_to_float(operator: Operator, cpu_kernel: Kernel, values: Tensor, dim: int, half_to_float: bool) -> Any:
    return cpu_kernel(values.float() if half_to_float else values, dim, False)


_GAPS: dict[tuple[str, str], Kernel] = {
    ("histc", ""): _integer_histogram,
    ("_softmax", ""): _softmax_to_float,
    ("_log_softmax", ""): _softmax_to_float,
    **{
        (name, variant): _product_with_dtype
        for name in ("mm", "bmm", "addmm", "baddbmm")
        for variant in ("dtype", "dtype_out")
    },
}


def fill_gap(operator: Operator) -> None:
    gap = _GAPS.get((operator.name, operator.variant)) if operator.namespace == "aten" else None
    if gap is None:
        return
    cpu_kernel = operator.call

    def call(*args: Any, **kwargs: Any) -> Any:
        on_gpu = labels.device_of(args[0]).type == "cuda"
        return gap(operator, cpu_kernel, *args, **kwargs) if on_gpu else cpu_kernel(*args, **kwargs)

    operator.call = call
