"""The C++ helpers that sort tensors by device, for foreach optimizers and DDP. Each now gets one device at a time."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from samestep.virtual.core import violations
from samestep.virtual.core.known_devices import CPU, Device
from samestep.virtual.core.labels import Tensor, device_of

_group = torch._C._group_tensors_by_device_and_dtype


def _positions_by_device(tensors: Sequence[Tensor]) -> dict[Device, list[int]]:
    positions: dict[Device, list[int]] = {}
    for position, tensor in enumerate(tensors):
        positions.setdefault(CPU if tensor is None else device_of(tensor), []).append(position)
    return positions


def _require_same_device(device: Device, first: Sequence[Tensor], others: Sequence[Tensor | None]) -> None:
    for own, other in zip(first, others, strict=False):
        if other is None or device_of(other) is device:
            continue
        if not (device_of(other) is CPU and other.numel() == 1 and other.dtype in (torch.float32, torch.float64)):
            error = RuntimeError(
                "Tensors of the same index must be on the same device and the same dtype except `step` tensors that "
                "can be CPU and float32/64 notwithstanding"
            )
            summary = f"a foreach operation got tensors on {device} and {device_of(other)}"
            violations.report(error, "foreach", summary, [own, other])


def _group_by_device_and_dtype(lists: Sequence[Sequence[Tensor | None]], with_indices: bool = False) -> dict[Any, Any]:
    if not lists or not lists[0] or any(0 < len(tensors) != len(lists[0]) for tensors in lists):
        return _group(lists, with_indices)  # type: ignore[no-any-return]  # for its error
    groups = {}
    for device, positions in _positions_by_device(lists[0]).items():
        chosen = [[tensors[position] for position in positions] if tensors else [] for tensors in lists]
        for others in chosen[1:]:
            _require_same_device(device, chosen[0], others)
        for (_, dtype), (members, indices) in _group(chosen, with_indices).items():
            groups[device, dtype] = members, [positions[index] for index in indices]
    return groups


def _broadcast_by_device(broadcast: Any) -> Any:
    def broadcast_coalesced(process_group: Any, tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> None:
        for device, positions in _positions_by_device(tensors).items():
            chosen = [tensors[position] for position in positions]
            # A tensor on the CPU travels alone and as itself, so that a finding can name it.
            for batch in ([tensor] for tensor in chosen) if device is CPU else [chosen]:
                broadcast(process_group, batch, *args, **kwargs)

    return broadcast_coalesced


def _buckets_by_device(assign: Any) -> Any:
    def assign_buckets(tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
        groups = _positions_by_device(tensors).values()
        if len(groups) < 2 or len(args) > 2 or kwargs:  # DDP passes the limits, and which gradients are sparse
            return assign(tensors, *args, **kwargs)
        limits, sparse, buckets = args[0], args[1] if len(args) > 1 else [], []
        for positions in groups:
            chosen = [tensors[position] for position in positions]
            members, sizes = assign(chosen, limits, [sparse[position] for position in positions] if sparse else [])
            buckets += [
                ([positions[index] for index in bucket], size) for bucket, size in zip(members, sizes, strict=True)
            ]
        buckets.sort()
        return [members for members, _ in buckets], [size for _, size in buckets]

    return assign_buckets


def _keep_buckets_of_split_models() -> None:
    """After the first step, DDP's reducer sorts its buckets again in C++, which would mix the devices once more."""
    create, rebuild = dist.Reducer.__init__, dist.Reducer._rebuild_buckets
    split: weakref.WeakSet[Any] = weakref.WeakSet()

    def create_reducer(reducer: Any, parameters: Sequence[Tensor], *args: Any, **kwargs: Any) -> None:
        create(reducer, parameters, *args, **kwargs)
        if len(_positions_by_device(parameters)) > 1:
            split.add(reducer)

    dist.Reducer.__init__ = create_reducer
    dist.Reducer._rebuild_buckets = lambda reducer: reducer not in split and rebuild(reducer)


def install() -> None:
    torch._C._group_tensors_by_device_and_dtype = _group_by_device_and_dtype
    if dist.is_available():
        dist._broadcast_coalesced = _broadcast_by_device(dist._broadcast_coalesced)
        dist._compute_bucket_assignment_by_size = _buckets_by_device(dist._compute_bucket_assignment_by_size)
        _keep_buckets_of_split_models()
