"""torch, across its releases."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Iterator
from typing import Any

#: By the names of their classes, because importing FSDP takes a second, which a command's launcher would spend too.
_WRAPPERS = {
    "FullyShardedDataParallel": "fsdp1",
    "FSDPModule": "fsdp2",
    "DistributedDataParallel": "ddp",
    "DataParallel": "data_parallel",
}


def wrapper_name(module: Any) -> str | None:
    return next((_WRAPPERS[kind.__name__] for kind in type(module).__mro__ if kind.__name__ in _WRAPPERS), None)


def store_options_for_socket() -> dict[str, Any]:
    """What a TCPStore needs in order to take a bound socket. Before torch 2.8, only its older server does."""
    import torch  # the fork server imports this module before it sets up the devices

    return {"use_libuv": False} if torch.__version__ < "2.8" else {}


def shard_offset(tensor: Any) -> tuple[int, ...]:
    """Where this rank's shard of a DTensor begins."""
    return _offset(tensor.shape, tensor.device_mesh, tensor.placements)


@functools.cache
def _offset(shape: Any, mesh: Any, placements: Any) -> tuple[int, ...]:
    package = (
        "torch.distributed.tensor" if "torch.distributed.tensor._utils" in sys.modules else "torch.distributed._tensor"
    )
    locate = importlib.import_module(f"{package}._utils").compute_local_shape_and_global_offset
    return tuple(locate(shape, mesh, placements)[1]) or (0,) * len(shape)


def scattered_positions(tensor: Any) -> Any:
    """Return where this rank's elements of a DTensor lie in the flat whole, or None if they form one box.

    They do not where a layer packs several matrices, each of which is split by itself.
    """
    import torch

    strided = [each for each in tensor.placements if type(each).__name__ == "_StridedShard"]
    dims = [getattr(each, "dim", None) for each in tensor.placements]
    # FSDP2 marks its axis as strided where tensor parallelism has split the same dimension before.
    if not any(dims.count(each.dim) == 1 or each is tensor.placements[-1] for each in strided):
        return None
    mesh, positions = tensor.device_mesh, torch.arange(tensor.numel(), device="cpu").view(tensor.shape)
    for axis, placement in enumerate(tensor.placements):
        if hasattr(placement, "dim"):
            positions = placement._split_tensor(positions, mesh.size(axis), with_padding=False)[0]
            positions = positions[mesh.get_coordinate()[axis]]
    return positions.reshape(-1).contiguous().numpy()


def tensor_shards(tensor: Any) -> int:
    """Return the number of pieces into which tensor parallelism has cut a DTensor."""
    mesh = tensor.device_mesh
    axes = zip(mesh.mesh_dim_names or ("tp",), mesh.shape, tensor.placements, strict=False)
    return max((int(size) for name, size, placed in axes if name == "tp" and not placed.is_replicate()), default=1)


def local_like(gradient: Any, parameter: Any) -> Any:
    """This rank's shard of a DTensor's gradient. One that is still a partial sum is reduced, as the optimizer will."""
    if gradient.placements != parameter.placements:
        gradient = gradient.redistribute(placements=parameter.placements)
    return gradient._local_tensor


def flat_shards(flat: Any) -> Iterator[tuple[Any, str, int, int, Any, Any]]:
    """For each parameter with elements in this rank's shard of one of FSDP1's flat parameters, yield its module, its
    name, its size, the first element that is here, those elements, and what an optimizer steps for them."""
    shard = getattr(flat, "_local_shard", flat.data)
    for index, (owner, shape, place) in enumerate(
        zip(flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True)
    ):
        if place.in_shard:
            own = shard[place.offset_in_shard : place.offset_in_shard + place.numel_in_shard]
            stepped = flat._params[index] if flat._params else own
            yield owner.module, owner.param_name, shape.numel(), place.intra_param_start_idx, own, stepped


def gradient_factor(optimizer: Any, step_arguments: dict[str, Any]) -> float:
    """What an optimizer's kernel multiplies each gradient by, so that nobody has to pass over them beforehand.

    `grad_scale` is a divisor where torch's GradScaler sets it as an attribute, and a factor where it is passed to
    DeepSpeed's `step`.
    """
    divisor = getattr(optimizer, "grad_scale", None)
    return float(step_arguments.get("grad_scale", 1.0)) / (1.0 if divisor is None else float(divisor))
