"""The copies between devices of one process that `nn.DataParallel` is built on, which torch has only in C++."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from samestep.virtual.core import devices, violations
from samestep.virtual.core.known_devices import CPU, Device
from samestep.virtual.core.labels import Tensor, device_of


def _on(tensor: Tensor, device: Device) -> Tensor:
    return torch.Tensor.to(tensor, device)


def _broadcast(tensor: Tensor, indices: Sequence[int]) -> list[Tensor]:
    return [_on(tensor, devices.cuda(index)) for index in indices]


def _broadcast_out(tensor: Tensor, outputs: Sequence[Tensor]) -> list[Tensor]:
    return [output.copy_(tensor) for output in outputs]


def _broadcast_coalesced(tensors: Sequence[Tensor], indices: Sequence[int], buffer_size: int) -> list[list[Tensor]]:
    strays = [tensor for tensor in tensors if device_of(tensor) is not devices.cuda(indices[0])]
    if strays:
        error = RuntimeError(f"All tensors must be on devices[0]: {indices[0]}")
        summary = f"broadcast from cuda:{indices[0]} got a tensor on {device_of(strays[0])}"
        violations.report(error, "broadcast_coalesced", summary, strays)
    return [[_on(tensor, devices.cuda(index)) for tensor in tensors] for index in indices]


def _scatter(
    tensor: Tensor, indices: Sequence[int], sizes: Sequence[int] | None, dim: int, streams: Any
) -> list[Tensor]:
    chunks = tensor.chunk(len(indices), dim) if sizes is None else tensor.split(list(sizes), dim)
    return [_on(chunk, devices.cuda(index)).contiguous() for chunk, index in zip(chunks, indices, strict=False)]


def _scatter_out(tensor: Tensor, outputs: Sequence[Tensor], dim: int, streams: Any) -> list[Tensor]:
    chunks = tensor.split([output.size(dim) for output in outputs], dim)
    return [output.copy_(chunk) for output, chunk in zip(outputs, chunks, strict=True)]


def _gather(tensors: Sequence[Tensor], dim: int, destination: int | None) -> Tensor:
    target = CPU if destination == -1 else devices.cuda(destination)
    return torch.cat([_on(tensor, target) for tensor in tensors], dim)


def _gather_out(tensors: Sequence[Tensor], output: Tensor, dim: int) -> Tensor:
    return output.copy_(_gather(tensors, dim, -1))


def install() -> None:
    for copier in (_broadcast, _broadcast_out, _broadcast_coalesced, _scatter, _scatter_out, _gather, _gather_out):
        setattr(torch._C, copier.__name__, copier)
