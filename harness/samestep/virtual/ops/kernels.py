"""Where CUDA's kernels and the CPU's accept different dtypes. Code that sees a CUDA device gets CUDA's answer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from samestep.virtual.core import labels
from samestep.virtual.core.labels import Tensor, TensorBase
from samestep.virtual.core.operators import SIXTEEN_BITS, Operator, tensors_in
from samestep.virtual.core.refusals import refuse
from samestep.virtual.ops import attention_kernels, sync_batch_norm
from samestep.virtual.ops.declarations import declaration

Kernel = Callable[..., Any]

#: For a smaller product, converting costs more than it saves.
_FEW_ELEMENTS = 1 << 12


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


def _floating_product(operator: Operator, cpu_kernel: Kernel) -> Kernel:
    """Products are frequent, so the device is looked up only for the dtypes that CUDA refuses."""

    def product(first: Tensor, *args: Any, **kwargs: Any) -> Any:
        is_refused = not (first.dtype.is_floating_point or first.dtype.is_complex)
        if is_refused and labels.device_of(first).type == "cuda" and all(each.numel() for each in (first, *args)):
            raise RuntimeError(f"{operator.name} on CUDA is not implemented for {first.dtype}")
        if first.dtype in SIXTEEN_BITS and first.numel() + args[-1].numel() > _FEW_ELEMENTS:
            return _in_fp32(operator, cpu_kernel, first, *args, **kwargs)
        return cpu_kernel(first, *args, **kwargs)

    return product


def _in_fp32(operator: Operator, cpu_kernel: Kernel, first: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Sum in fp32 and round once, as CUDA does. Most CPUs take a hundred times as long in 16 bits."""
    if first.dtype not in SIXTEEN_BITS or any(each.dtype is not first.dtype for each in tensors_in(args)):
        return cpu_kernel(first, *args, **kwargs)
    wide = (TensorBase.to(each, torch.float32) if isinstance(each, torch.Tensor) else each for each in (first, *args))
    result = cpu_kernel(*wide, **kwargs)
    if isinstance(result, tuple):
        return tuple(each if each is None else TensorBase.to(each, first.dtype) for each in result)
    return TensorBase.to(result, first.dtype)


def _unmixed_layer_norm(operator: Operator, cpu_kernel: Kernel, values: Tensor, shape: Any, *args: Any) -> Any:
    for parameter in args[:2]:
        if parameter is not None and parameter.dtype is not values.dtype:
            expected, found = (TensorBase.type(each)[6:-6] for each in (values, parameter))
            raise RuntimeError(f"expected scalar type {expected} but found {found}")
    return cpu_kernel(values, shape, *args)


_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot")
_GAPS: dict[tuple[str, str], Kernel] = {
    ("native_layer_norm", ""): _unmixed_layer_norm,
    ("convolution", ""): _in_fp32,
    ("convolution_backward", ""): _in_fp32,
    ("histc", ""): _integer_histogram,
    ("_softmax", ""): _softmax_to_float,
    ("_log_softmax", ""): _softmax_to_float,
    **{
        (name, variant): _product_with_dtype
        for name in ("mm", "bmm", "addmm", "baddbmm")
        for variant in ("dtype", "dtype_out")
    },
}


def _is_for_cuda_only(operator: Operator) -> bool:
    runs_on_cpu = operator.has_kernel(torch._C.DispatchKey.CPU) or operator.composite_key is not None
    return not runs_on_cpu and declaration(operator.name, operator.variant).has_cuda_kernel


def fill_gap(operator: Operator) -> None:
    if operator.namespace != "aten":
        return
    gap, cpu_kernel = _GAPS.get((operator.name, operator.variant)), operator.call
    if operator.name in _PRODUCTS and not operator.variant:
        operator.call = _floating_product(operator, cpu_kernel)
    elif gap is not None:

        def call(*args: Any, **kwargs: Any) -> Any:
            on_gpu = labels.device_of(args[0]).type == "cuda"
            return gap(operator, cpu_kernel, *args, **kwargs) if on_gpu else cpu_kernel(*args, **kwargs)

        operator.call = call
    elif operator.name in attention_kernels.KERNELS and not operator.variant:
        fused = attention_kernels.KERNELS[operator.name]

        def attend(first: Tensor | None, *args: Any, **kwargs: Any) -> Any:
            if first is None:  # backward is also called for an output that got no gradient
                return (None,) * len(getattr(torch.ops.aten, operator.name).default._schema.returns)
            return (cpu_kernel if first.is_meta else fused)(first, *args, **kwargs)

        operator.call = attend
    elif _is_for_cuda_only(operator):
        refused = refuse(f"The operator {operator.name}, which has only a CUDA kernel,", "Choose another.")
        stand_in = refused if operator.variant else sync_batch_norm.KERNELS.get(operator.name, refused)

        def call_or_stand_in(*args: Any, **kwargs: Any) -> Any:
            try:
                return cpu_kernel(*args, **kwargs)  # other layouts, and meta, may have kernels of their own
            except NotImplementedError:
                if not any(labels.device_of(tensor).type == "cuda" for tensor in tensors_in(args)):
                    raise
            return stand_in(*args, **kwargs)

        operator.call = call_or_stand_in
