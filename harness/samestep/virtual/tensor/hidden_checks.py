"""Device checks that C++ makes before the dispatch mode sees an operator, and results that it keeps on the CPU.

These happen out of the mode's sight, so the entry points of such functions are wrapped.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from samestep.virtual.core import labels, violations
from samestep.virtual.core.known_devices import CPU
from samestep.virtual.core.labels import Tensor
from samestep.virtual.core.operators import tensors_in

Function = Callable[..., Any]


def _requiring_cpu(function: Function, position: int, keyword: str, kind: type[Exception], message: str) -> Function:
    name = function.__name__.strip("_")

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        value = args[position] if position < len(args) else kwargs.get(keyword)
        device = labels.label_of(value).device if isinstance(value, torch.Tensor) else None
        if device is not None and device.type == "cuda":
            summary = f"{name} needs {keyword} on cpu, and got {device}"
            violations.report(kind(message.format(device=device)), name, summary, [value])
        return function(*args, **kwargs)

    return checked


def _requiring_one_device(function: Function, message: str) -> Function:
    name = function.__name__

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        tensors = [tensor for tensor in tensors_in([*args, *kwargs.values()]) if labels.label_of(tensor).device]
        if len({labels.device_of(tensor) for tensor in tensors}) > 1:
            violations.report(RuntimeError(message), name, tensors=tensors)
        return function(*args, **kwargs)

    return checked


def _with_lengths_on_cpu(function: Function) -> Function:
    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        data, lengths = function(*args, **kwargs)
        return data, labels.place(lengths, CPU)

    return run


def _with_listed_lengths(ctc_loss: Function) -> Function:
    """torch reads tensors of lengths into lists, except under a dispatch mode, where it divides by them as they are."""

    @functools.wraps(ctc_loss)
    def run(*args: Any, **kwargs: Any) -> Any:
        lengths = args[2:4]
        if all(type(each) is torch.Tensor and not (each.is_floating_point() or each.is_meta) for each in lengths):
            args = (*args[:2], *(each.reshape(-1).tolist() for each in lengths), *args[4:])
        return ctc_loss(*args, **kwargs)

    return run


def install() -> None:
    torch.ctc_loss = _with_listed_lengths(torch.ctc_loss)

    message = "'lengths' argument should be a 1D CPU int64 tensor, but got 1D {device} Long tensor"
    pack = _requiring_cpu(torch._pack_padded_sequence, 1, "lengths", RuntimeError, message)
    torch._VF._pack_padded_sequence = _with_lengths_on_cpu(pack)
    torch._VF._pad_packed_sequence = _with_lengths_on_cpu(torch._pad_packed_sequence)

    message = "tensor_split expected tensor_indices_or_sections to be on cpu, but it's on {device}"
    for owner in (torch, torch.Tensor):
        owner.tensor_split = _requiring_cpu(owner.tensor_split, 1, "tensor_indices_or_sections", RuntimeError, message)

    for name in ("apply_", "map_", "map2_"):
        message = f"{name} is only implemented on CPU tensors"
        setattr(torch.Tensor, name, _requiring_cpu(getattr(torch.Tensor, name), 0, "self", TypeError, message))

    for name in ("meshgrid", "cartesian_prod"):
        message = "meshgrid expects all tensors to have the same device"
        setattr(torch._VF, name, _requiring_one_device(getattr(torch._VF, name), message))
    for owner, name in itertools.product((torch, torch.Tensor), ("quantile", "nanquantile")):
        message = "quantile() q tensor must be on the same device as the input tensor"
        setattr(owner, name, _requiring_one_device(getattr(owner, name), message))

    message = "Expected scalars to be on CPU, got {device} instead."
    for name in ("_foreach_addcmul", "_foreach_addcmul_", "_foreach_addcdiv", "_foreach_addcdiv_"):
        setattr(torch, name, _requiring_cpu(getattr(torch, name), 3, "scalars", RuntimeError, message))
