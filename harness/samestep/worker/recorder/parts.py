"""Finding the part of each weight and gradient that this rank holds, whatever shards it, without any collective."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from samestep.worker.compat import deepspeed_api, torch_api
from samestep.worker.recorder.wrappers import plain_name

#: A larger tensor is kept as a random projection of this shape. The width is prime, so that it lines up with no layer.
_SKETCH_SHAPE = (16, 4093)


@dataclass(frozen=True)
class Part:
    """A box of elements out of a whole tensor."""

    name: str
    #: The shape in which the part is a box: the tensor's own, or a flat one.
    frame: tuple[int, ...]
    start: tuple[int, ...]
    tensor: Any

    @property
    def box(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.start, self.tensor.shape, strict=True))

    @property
    def is_whole(self) -> bool:
        return bool(self.tensor.numel() == math.prod(self.frame))

    @property
    def key(self) -> str:
        """The name and the region. Ranks that have the same key hold copies of the same elements."""
        return f"{self.name}@" + ("" if self.is_whole else f"{self.start}{tuple(self.tensor.shape)}")

    def on_cpu(self) -> Part:
        return replace(self, tensor=self.tensor.detach().to("cpu", copy=True).contiguous())

    def checksum(self) -> int:
        return zlib.crc32(self.tensor.reshape(-1).view(torch.uint8).numpy())

    def holding(self, tensor: Any) -> Part:
        """The same elements of another tensor. FSDP1 gives an unsharded parameter its own shape, in a flat frame."""
        return replace(self, tensor=tensor.reshape(-1) if len(self.frame) == 1 else tensor)

    def sketch(self) -> Any:
        """The whole tensor, flat and with zeros outside the part. A large one is projected onto random signs.

        The projection is linear, so the sketches of parts add up, and it keeps norms and distances to about 1%.
        """
        size, (height, width) = math.prod(self.frame), _SKETCH_SHAPE
        is_large = size > height * width
        flat = torch.zeros(size + -size % width * is_large, dtype=torch.float32, device="cpu")
        flat[:size].view(self.frame)[self.box] = self.tensor.detach().cpu()
        if not is_large:
            return flat
        rows = flat.view(-1, width)
        signs = torch.randint(2, (height, len(rows)), generator=torch.Generator().manual_seed(0), device="cpu") * 2 - 1
        return (signs.float() @ rows).flatten() / math.sqrt(height)


@dataclass(frozen=True)
class Weight:
    """A parameter or a buffer, as this rank holds it."""

    #: The tensors that the forward pass reads. There are two where a gathered copy is kept beside the shard.
    parts: list[Part]
    #: What an optimizer steps: a parameter, or a slice of a flat one. It is None where that is another rank's job.
    stepped: Part | None
    is_buffer: bool = False
    #: It lies in a shard of a flat parameter, so other ranks may hold none of it even where this one holds all.
    is_in_flat_shard: bool = False
    is_trained: bool = False
    has_master_copy: bool = False

    @property
    def master_copies(self) -> list[Part]:
        """What an optimizer steps in place of the weight and copies back to it, as ZeRO's does."""
        return [self.stepped] if self.stepped and self.has_master_copy else []

    def named(self, name: str) -> Weight:
        stepped = self.stepped and replace(self.stepped, name=name)
        return replace(self, parts=[replace(part, name=name) for part in self.parts], stepped=stepped)


def whole_part(name: str, tensor: Any) -> Part:
    return Part(name, tuple(tensor.shape), (0,) * tensor.dim(), tensor)


def weights_of(model: Any, prefix: str, seen: set[int]) -> Iterator[Weight]:
    """The weights of a model that are not in `seen`. Quantized ones are left out, as they are not plain numbers."""
    paths = {id(module): path for path, module in model.named_modules()}

    def name_of(module: Any, name: str) -> str:
        return prefix + plain_name(f"{paths[id(module)]}.{name}".removeprefix("."))

    for module in model.modules():
        if (flat := getattr(module, "__dict__", {}).get("_handle")) and hasattr(flat, "flat_param"):
            seen.update(map(id, [flat.flat_param, *(flat.flat_param._params or ())]))
            for owner, name, size, start, shard, stepped in torch_api.flat_shards(flat.flat_param):
                if not _is_quantized(owner, name):
                    part = Part(name_of(owner, name), (size,), (start,), shard)
                    yield Weight([part], replace(part, tensor=stepped), False, True, flat.flat_param.requires_grad)
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is None or id(tensor) in seen or getattr(tensor, "_fsdp_flattened", False):
                continue
            seen.add(id(tensor))
            if not (_is_quantized(module, name) or torch.nn.parameter.is_lazy(tensor) or tensor.is_meta):
                yield replace(weight_of(name_of(module, name), tensor), is_buffer=name in module._buffers)


def weight_of(name: str, tensor: Any) -> Weight:
    return replace(_held(name, tensor), is_trained=tensor.requires_grad)


def _held(name: str, tensor: Any) -> Weight:
    if hasattr(tensor, "device_mesh"):
        part = Part(name, tuple(tensor.shape), torch_api.shard_offset(tensor), tensor.detach().to_local())
        return Weight([part], replace(part, tensor=tensor))
    parts = [whole_part(name, tensor.data)] if tensor.numel() else []
    size = getattr(tensor, "ds_numel", tensor.numel())
    if partition := deepspeed_api.weight_partition(tensor):
        parts.insert(0, Part(name, (size,), (partition[0],), partition[1]))
    if not deepspeed_api.has_master_copy(tensor):
        return Weight(parts, whole_part(name, tensor))
    master = deepspeed_api.master_partition(tensor)
    return Weight(parts, Part(name, (size,), (master[0],), master[1]) if master else None, has_master_copy=True)


def gradients_of(parameters: list[Any], weights: list[Weight]) -> Iterator[Part]:
    """The gradients of an optimizer's parameters, cut and named as the weights that those stand for."""
    stepped = [weight.stepped for weight in weights if weight.stepped]
    by_identity = {id(part.tensor): part for part in stepped}
    for parameter in parameters:
        if (gradient := parameter.grad) is None:
            continue
        if hasattr(gradient, "device_mesh"):
            gradient = torch_api.local_like(gradient, parameter)
        gradient = gradient.to_dense() if gradient.is_sparse else gradient
        if part := by_identity.get(id(parameter)):
            yield part.holding(gradient)
            continue
        for part in stepped:
            if (offset := offset_in(parameter, part.tensor)) is not None:
                yield replace(part, tensor=gradient.reshape(-1)[offset : offset + part.tensor.numel()])


def offset_in(flat: Any, piece: Any) -> int | None:
    """Where `piece` begins in `flat`, if it is a slice of it."""
    if hasattr(flat, "device_mesh") or hasattr(piece, "device_mesh") or not piece.numel():
        return None
    offset = (piece.data_ptr() - flat.data_ptr()) // flat.element_size()
    return offset if 0 <= offset < flat.numel() and piece.device == flat.device else None


def _is_quantized(module: Any, name: str) -> bool:
    return name == "weight" and type(module).__module__.startswith("bitsandbytes") and "Linear" in type(module).__name__
