"""torch, across its releases."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from typing import Any


def store_options_for_socket() -> dict[str, Any]:
    """What a TCPStore needs in order to take a bound socket. Before torch 2.8, only its older server does."""
    import torch  # the fork server imports this module before it sets up the devices

    return {"use_libuv": False} if torch.__version__ < "2.8" else {}


def shard_offset(tensor: Any) -> tuple[int, ...]:
    """Where this rank's shard of a DTensor begins."""
    package = (
        "torch.distributed.tensor" if "torch.distributed.tensor._utils" in sys.modules else "torch.distributed._tensor"
    )
    locate = importlib.import_module(f"{package}._utils").compute_local_shape_and_global_offset
    return tuple(locate(tensor.shape, tensor.device_mesh, tensor.placements)[1]) or (0,) * tensor.dim()


def local_like(gradient: Any, parameter: Any) -> Any:
    """This rank's shard of a DTensor's gradient. One that is still a partial sum is reduced, as the optimizer will."""
    if gradient.placements != parameter.placements:
        gradient = gradient.redistribute(placements=parameter.placements)
    return gradient.detach().to_local()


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
