"""Reading parameters through whatever wraps a model. The wrapper is found by looking, never taken from the job."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

_WRAPPER_NAMES = re.compile(r"^(module\.|_orig_mod\.)+|_fsdp_wrapped_module\.|_checkpoint_wrapped_module\.|_orig_mod\.")
_ADAPTER_NAMES = re.compile(r"^base_model\.model\.|base_layer\.")


def plain_name(name: str) -> str:
    return _WRAPPER_NAMES.sub("", name)


def world_size() -> int:
    return int(dist.get_world_size()) if dist.is_initialized() else 1


def local_part(tensor: Any) -> Any:
    """What this rank holds of a tensor between steps."""
    if getattr(tensor, "ds_tensor", None) is not None:
        return tensor.ds_tensor
    return tensor.detach().to_local() if _is_dtensor(tensor) else tensor


def _is_dtensor(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


def _cpu_copy(tensor: Any) -> Any:
    return tensor.detach().to("cpu", copy=True).contiguous()


def _is_split_by_rows(tensor: Any) -> bool:
    """Over all ranks, as plain FSDP2 splits."""
    is_by_rows = _is_dtensor(tensor) and [repr(placement) for placement in tensor.placements] == ["Shard(dim=0)"]
    return is_by_rows and tensor.device_mesh.size() == world_size()


def _join_rows(parameters: dict[str, Any]) -> dict[str, Any]:
    """In one collective. One for each parameter would take a fifth of a tiny run."""
    shards: list[Any] = [None] * world_size()
    if parameters:
        dist.all_gather_object(shards, {name: _cpu_copy(local_part(p)) for name, p in parameters.items()})
    return {name: torch.cat([own[name] for own in shards]) for name in parameters}


class Wrapper:
    """No wrapper, or one under which parameters are whole or are DTensors."""

    def __init__(self, model: Any, name: str) -> None:
        self.model = model
        self.name = name
        #: By identity, the axis and the number of pieces of each plain parameter that tensor parallelism has cut.
        self._cuts: dict[int, tuple[int, int]] = {}

    def find_cuts(self, whole_shapes: dict[str, tuple[int, ...]]) -> None:
        """Some kinds of tensor parallelism leave plain parameters, of which only the shape says that they are cut."""
        for name, parameter in self.model.named_parameters():
            whole = whole_shapes.get(_ADAPTER_NAMES.sub("", plain_name(name)), ())
            shape = getattr(parameter, "ds_shape", parameter.shape)
            for axis, (size, own) in enumerate(zip(whole, shape, strict=False)):
                if size > own > 0:
                    self._cuts[id(parameter)] = axis, size // own

    def tensor_shards(self, parameter: Any) -> int:
        """The number of pieces into which tensor parallelism has cut a parameter."""
        if not _is_dtensor(parameter):
            return self._cuts.get(id(parameter), (0, 1))[1]
        mesh = parameter.device_mesh
        axes = zip(mesh.mesh_dim_names or ("tp",), mesh.shape, parameter.placements, strict=False)
        return max((int(size) for name, size, placed in axes if name == "tp" and not placed.is_replicate()), default=1)

    def _uncut(self, parameter: Any, piece: Any) -> Any:
        if id(parameter) not in self._cuts:
            return piece
        (axis, count), pieces = self._cuts[id(parameter)], [None] * world_size()
        dist.all_gather_object(pieces, piece)
        first = dist.get_rank() // count * count
        return torch.cat(pieces[first : first + count], dim=axis)

    def trainable_weights(self) -> dict[str, Any]:
        """Whole copies on the CPU, each in the type that it is kept in. Every rank must call this, as it may gather."""
        with torch.no_grad(), self._gathered():
            trainable = {plain_name(name): p for name, p in self.model.named_parameters() if p.requires_grad}
            joined = _join_rows({name: p for name, p in trainable.items() if _is_split_by_rows(p)})
            return {
                name: joined[name] if name in joined else self._uncut(parameter, _cpu_copy(self._whole(parameter)))
                for name, parameter in trainable.items()
            }

    def elements(self) -> int:
        with self._gathered():
            return sum(getattr(parameter, "ds_numel", parameter.numel()) for parameter in self.model.parameters())

    def copies(self, parameter: Any) -> int:
        """How many ranks step the same elements of one of the optimizer's parameters."""
        if not _is_dtensor(parameter):
            return world_size() // self.tensor_shards(parameter)
        copies = world_size()
        for axis, placement in enumerate(parameter.placements):
            copies //= 1 if placement.is_replicate() else parameter.device_mesh.size(axis)
        return copies

    def _gathered(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def _whole(self, parameter: Any) -> Any:
        if not _is_dtensor(parameter):
            return parameter
        mesh = parameter.device_mesh
        shard = local_part(parameter).to(mesh.device_type)  # NCCL cannot gather offloaded shards
        layout = {"shape": parameter.shape, "stride": parameter.stride()}
        return type(parameter.data).from_local(shard, mesh, parameter.placements, **layout).full_tensor()


class Fsdp1(Wrapper):
    def __init__(self, model: Any, root: Any) -> None:
        super().__init__(model, "fsdp1")
        self._shards = 1 if root.sharding_strategy.name == "NO_SHARD" else int(root.world_size)

    def copies(self, parameter: Any) -> int:
        is_managed = getattr(parameter, "_fsdp_flattened", False) or hasattr(parameter, "_is_flat_param")
        return world_size() // self._shards if is_managed else world_size()

    @contextlib.contextmanager
    def _gathered(self) -> Iterator[None]:
        with dist.fsdp.FullyShardedDataParallel.summon_full_params(self.model, writeback=False):
            yield


class Zero(Wrapper):
    def __init__(self, engine: Any) -> None:
        self._stage = int(engine.zero_optimization_stage())
        super().__init__(engine, f"zero{self._stage}")

    def copies(self, parameter: Any) -> int:
        return 1 if self._stage else world_size()

    def _whole(self, parameter: Any) -> Any:
        if self._stage < 3 and parameter.dtype == torch.float32:
            return parameter
        # A 16-bit copy rounds most of an update away, so read the optimizer's own.
        master = sys.modules["deepspeed"].utils.safe_get_full_fp32_param(parameter)
        return parameter if master is None else master


def find_wrapper(model: Any, whole_shapes: dict[str, tuple[int, ...]]) -> Wrapper:
    wrapper = _outermost(model)
    wrapper.find_cuts(whole_shapes)
    if wrapper.name == "none" and max(map(wrapper.tensor_shards, model.parameters()), default=1) > 1:
        wrapper.name = "tp"
    return wrapper


def _outermost(model: Any) -> Wrapper:
    if hasattr(type(model), "zero_optimization_stage"):
        return Zero(model)
    for module in model.modules():
        # By name, because importing FSDP takes a second, which a command's launcher would spend too.
        classes = [kind.__name__ for kind in type(module).__mro__]
        if "FullyShardedDataParallel" in classes:
            return Fsdp1(model, module)
        if "FSDPModule" in classes:
            return Wrapper(model, "fsdp2")
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            return Wrapper(model, "ddp")
        if isinstance(module, torch.nn.DataParallel):
            return Wrapper(model, "data_parallel")
    return Wrapper(model, "none")
