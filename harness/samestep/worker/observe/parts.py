"""Finding the part of each weight and gradient that this rank holds, whatever shards it, without any collective."""

from __future__ import annotations

import contextlib
import functools
import math
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy
import torch

from samestep.worker.compat import deepspeed_api, peft_api, torch_api

#: A larger tensor is kept as a random projection of this shape. The width is prime, so that it lines up with no layer.
_SKETCH_SHAPE = (16, 4093)
_WRAPPER_NAMES = re.compile(r"^(module\.|_orig_mod\.)+|_fsdp_wrapped_module\.|_checkpoint_wrapped_module\.|_orig_mod\.")


_BASE = torch._C.TensorBase


def directly(tensor: Any) -> contextlib.AbstractContextManager[Any]:
    """Let torch work on a plain tensor without the virtual devices, which would take most of the time."""
    return (
        torch._C._DisableTorchDispatch()
        if type(tensor) in (torch.Tensor, torch.nn.Parameter)
        else contextlib.nullcontext()
    )


def host_copy(tensor: Any, dtype: Any = None) -> Any:
    """Return a contiguous copy on the CPU, outside any graph."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return tensor.detach().to("cpu", dtype, copy=True).contiguous()
    with directly(tensor):
        return _BASE.to(tensor.detach(), "cpu", dtype, copy=True).contiguous()


@functools.cache
def plain_name(name: str) -> str:
    """Return a parameter's name without what wrappers have added to it."""
    return _WRAPPER_NAMES.sub("", name)


def local_part(tensor: Any) -> Any:
    """Return what this rank holds of a tensor between steps."""
    if getattr(tensor, "ds_tensor", None) is not None:
        return tensor.ds_tensor
    return tensor._local_tensor if hasattr(tensor, "device_mesh") else tensor


@dataclass(frozen=True)
class Part:
    """A box of elements out of a whole tensor."""

    name: str
    #: The shape in which the part is a box: the tensor's own, or a flat one.
    frame: tuple[int, ...]
    start: tuple[int, ...]
    tensor: Any
    #: Where the elements form no box, the position of each in the flat whole, as an array of numpy's.
    positions: Any = None

    @property
    def size(self) -> int:
        """The number of elements in the whole tensor."""
        return math.prod(self.frame)

    @property
    def is_whole(self) -> bool:
        return bool(self.tensor.numel() == self.size)

    @property
    def key(self) -> str:
        """The name and the region. Ranks that have the same key hold copies of the same elements."""
        start = self.start if self.positions is None else zlib.crc32(self.positions)
        return f"{self.name}@" + ("" if self.is_whole else f"{start}{tuple(self.tensor.shape)}")

    def read(self, whole: Any) -> Any:
        """Return this part's elements of a flat whole on the CPU."""
        with directly(whole):
            if self.positions is not None:
                return whole[torch.from_numpy(self.positions)].view(self.tensor.shape)
            return whole.view(self.frame)[self._box]

    def write(self, whole: Any, values: Any) -> None:
        """Set this part's elements of a flat whole on the CPU."""
        with directly(values):
            if self.positions is not None:
                whole.index_copy_(0, torch.from_numpy(self.positions), _BASE.to(values.reshape(-1), whole.dtype))
            else:
                whole.view(self.frame)[self._box].copy_(values)

    def fill(self, whole: Any) -> None:
        """Give this part its elements of a flat whole."""
        with directly(self.tensor):
            _BASE.copy_(self.tensor.data, self.read(whole))

    def within(self, outer: Part) -> Part:
        """Return the same elements as a part of the tensor that `outer` was cut from."""
        positions = self.read(outer.read(torch.arange(outer.size, device="cpu")).reshape(-1))
        return replace(self, frame=outer.frame, positions=positions.reshape(-1).contiguous().numpy())

    @property
    def _box(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.start, self.tensor.shape, strict=True))

    def on_cpu(self) -> Part:
        return Part(self.name, self.frame, self.start, host_copy(self.tensor), self.positions)

    def checksum(self) -> int:
        return zlib.crc32(self.bytes())

    def bytes(self) -> Any:
        """Return the bytes of a part that is on the CPU."""
        with directly(self.tensor):
            return self.tensor.reshape(-1).view(torch.uint8).numpy()

    def holding(self, tensor: Any) -> Part:
        """The same elements of another tensor. FSDP1 gives an unsharded parameter its own shape, in a flat frame."""
        is_flat = len(self.start) == 1 and tensor.dim() != 1
        return Part(self.name, self.frame, self.start, tensor.reshape(-1) if is_flat else tensor, self.positions)

    def sketch(self) -> Any:
        """Return the whole tensor as a flat array, with zeros outside the part. A large one is projected onto signs.

        The projection is linear, so the sketches of parts add up, and it keeps norms and distances to about 1%.
        """
        size, (height, width) = self.size, _SKETCH_SHAPE
        is_large = size > height * width
        flat = values = host_copy(self.tensor, torch.float32)
        with directly(values):
            if is_large or not self.is_whole:
                flat = values.new_zeros(size + (-size % width if is_large else 0))
                self.write(flat[:size], values)
            array = flat.numpy().reshape(-1)
        return (
            (signs(height, len(array) // width) @ array.reshape(-1, width)).ravel() / math.sqrt(height)
            if is_large
            else array
        )


@functools.cache
def signs(height: int, width: int) -> Any:
    """Return random signs, which are the same in every process and release."""
    return (numpy.random.RandomState(0).randint(2, size=(height, width)) * 2 - 1).astype("float32")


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
    #: The number of pieces into which tensor parallelism has cut it.
    cuts: int = 1

    @property
    def master_copies(self) -> list[Part]:
        """What an optimizer steps in place of the weight and copies back to it, as ZeRO's does."""
        return [self.stepped] if self.stepped and self.has_master_copy else []

    def cut_from(self, whole_shape: tuple[int, ...], own_shape: tuple[int, ...]) -> Weight:
        """Some kinds of tensor parallelism leave plain parameters, of which only the shape says that they are cut."""
        counts = [whole // own if whole > own > 0 else 1 for whole, own in zip(whole_shape, own_shape, strict=False)]
        if max(counts, default=1) == 1:
            return self
        start = tuple(torch.distributed.get_rank() % count * own for count, own in zip(counts, own_shape, strict=True))
        outer = Part("", whole_shape, start, torch.empty(own_shape, device="meta"))
        stepped = self.stepped and self.stepped.within(outer)
        return replace(self, parts=[part.within(outer) for part in self.parts], stepped=stepped, cuts=max(counts))

    def named(self, name: str) -> Weight:
        stepped = self.stepped and replace(self.stepped, name=name)
        return replace(self, parts=[replace(part, name=name) for part in self.parts], stepped=stepped)


def whole_part(name: str, tensor: Any) -> Part:
    return Part(name, tuple(tensor.shape), (0,) * tensor.dim(), tensor)


def weights_of(model: Any, prefix: str, seen: set[int], whole_shapes: dict[str, tuple[int, ...]]) -> Iterator[Weight]:
    """The weights of a model that are not in `seen`. Quantized ones are left out, as they are not plain numbers."""
    modules = dict(model.named_modules())
    paths = {id(module): path for path, module in modules.items()}

    def name_of(module: Any, name: str) -> str:
        return prefix + plain_name(f"{paths[id(module)]}.{name}".removeprefix("."))

    for module in modules.values():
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
                weight = weight_of(name_of(module, name), tensor, is_buffer=name in module._buffers)
                if whole_shapes and not hasattr(tensor, "device_mesh"):
                    whole = whole_shapes.get(peft_api.base_name(name_of(module, name).removeprefix(prefix)), ())
                    weight = weight.cut_from(whole, tuple(getattr(tensor, "ds_shape", tensor.shape)))
                yield weight


def weight_of(name: str, tensor: Any, *, is_buffer: bool = False) -> Weight:
    weight = functools.partial(Weight, is_buffer=is_buffer, is_trained=tensor.requires_grad)
    if hasattr(tensor, "device_mesh"):
        place = name, tuple(tensor.shape), torch_api.shard_offset(tensor)
        positions, cuts = torch_api.scattered_positions(tensor), torch_api.tensor_shards(tensor)
        return weight([Part(*place, tensor._local_tensor, positions)], Part(*place, tensor, positions), cuts=cuts)
    parts = [whole_part(name, tensor)] if tensor.numel() else []
    size = getattr(tensor, "ds_numel", tensor.numel())
    if partition := deepspeed_api.weight_partition(tensor):
        parts.insert(0, Part(name, (size,), (partition[0],), partition[1]))
    if not deepspeed_api.has_master_copy(tensor):
        return weight(parts, whole_part(name, tensor))
    master = deepspeed_api.master_partition(tensor)
    return weight(parts, Part(name, (size,), (master[0],), master[1]) if master else None, has_master_copy=True)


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
