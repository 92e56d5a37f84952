"""Operators on hollow tensors: they only work out the shapes of their results, which torch's meta kernels know."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from samestep.virtual.core import hollow
from samestep.virtual.core.labels import Tensor, storage_of
from samestep.virtual.core.operators import Operator, argument, tensors_in, with_argument

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_Tensor, _aten, _META, _CPU = torch.Tensor, torch.ops.aten, torch.device("meta"), torch.device("cpu")
_empty_strided = _aten.empty_strided.default._op
_is_meta = torch._C.TensorBase.is_meta.__get__
#: These change what a tensor is, or pass it on, and none of its values.
_VALUE_FREE = ("set", "resize", "resize_as", "resize_output", "record_stream", "unsafe_view", "lift_fresh")
_COLLECTIVES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "_dtensor", "profiler")
_MOST_PLANS = 20_000
_SPREAD = "Where a model picks its best few, as a router picks experts, the choices were spread evenly."
_NONE_SELECTED = "Where the size of a result depends on values that were not computed, those were taken to be zero."


class _New(NamedTuple):
    """A result that the operator allocates."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any

    @property
    def is_hollow(self) -> bool:
        return bool(self.dtype.is_floating_point and math.prod(self.shape) * self.dtype.itemsize >= hollow.LARGE)


class _Given(NamedTuple):
    """A result that is the operator's tensor argument of this number, which it may have resized."""

    number: int
    shape: tuple[int, ...]


class _View(NamedTuple):
    """A result that lies in the storage of the operator's tensor argument of this number."""

    number: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class _Plan(NamedTuple):
    #: The operator's result, with a description of each tensor. It is None if only its kernel can tell.
    result: Any
    makes_hollow: bool = False
    is_view: bool = False


_plans: dict[object, _Plan] = {}


def stand_in(operator: Operator) -> None:
    """Let the operator skip its kernel wherever it reads or makes a hollow tensor."""
    kernel, tags = operator.call, operator.overload.tags
    written = [each for each in operator.tensors if each.written]
    reads_values = torch.Tag.data_dependent_output in tags
    is_value_free = operator.family in _VALUE_FREE or torch.Tag.inplace_view in tags
    if is_value_free or operator.namespace in _COLLECTIVES or not (written or operator.allocates or reads_values):
        return
    returns_nothing, makes_floats = not operator.overload._schema.returns, operator.takes_device

    def call(*args: Any, **kwargs: Any) -> Any:
        tensors: list[Tensor] = []
        key = (id(operator), _key(args, tensors), _key((*kwargs, *kwargs.values()), tensors) if kwargs else None)
        if any(_is_meta(each) or each.layout is not torch.strided for each in tensors) or kwargs.get("device") == _META:
            return kernel(*args, **kwargs)
        has_hollow = any(map(hollow.is_hollow, tensors))
        if not has_hollow and operator.family == "topk":
            return _spread(operator, args, kwargs, kernel(*args, **kwargs))
        if not has_hollow and (
            not operator.allocates or not (makes_floats or any(each.dtype.is_floating_point for each in tensors))
        ):
            return kernel(*args, **kwargs)
        for parameter in written if has_hollow else ():
            for target in tensors_in(argument(operator, args, kwargs, parameter.name)):
                hollow.declare(target)
        if returns_nothing:
            return None
        if operator.family == "index" and any(each.dtype is torch.bool for each in tensors[1:]):
            return call(args[0], _without_masks(args[1]))
        if (plan := _plans.get(key)) is None:
            if len(_plans) > _MOST_PLANS:
                _plans.clear()
            plan = _plans[key] = _Plan(None) if reads_values else _make_plan(operator, args, kwargs)
        if plan.is_view or not (has_hollow or plan.makes_hollow):
            result = kernel(*args, **kwargs)
            # What is written from a hollow tensor keeps its values, so they must not be garbage.
            is_blank = "empty" in operator.family and storage_of(result).nbytes() < hollow.LARGE
            return result.zero_() if is_blank else result
        if plan.result is None:
            return _on_zeros(operator, kernel, args, kwargs)
        return _spread(operator, args, kwargs, _mapped(plan.result, lambda part: _build(part, tensors)))

    operator.call = call


def _key(values: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
    """Return all that the shapes of an operator's results depend on, and list its tensors."""
    key: list[Any] = []
    for value in values:
        if isinstance(value, _Tensor):
            tensors.append(value)
            key.append((value.shape, value.stride() if value.layout is torch.strided else None, value.dtype))
        elif isinstance(value, list | tuple):
            key.append(_key(value, tensors))
        elif not isinstance(value, torch._C.Generator):
            key += (type(value), value)
    return tuple(key)


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, _Tensor | _New | _Given | _View):
        return change(value)
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_mapped(item, change) for item in value)
    return {name: _mapped(item, change) for name, item in value.items()} if isinstance(value, dict) else value


def _make_plan(operator: Operator, args: Args, kwargs: Kwargs, as_bf16: Any = None) -> _Plan:
    """Tensors of the dtype `as_bf16` are shown to the meta kernel as bf16, which is all that some of them take."""
    twins: list[Tensor] = []
    given = args, kwargs

    def twin(tensor: Tensor) -> Tensor:
        dtype = torch.bfloat16 if tensor.dtype is as_bf16 else tensor.dtype
        twins.append(_empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device=_META))
        return twins[-1]

    args, kwargs = _mapped((args, kwargs), twin)
    for name, value in (("device", _META), ("generator", None)):
        if name in operator.positions and (name != "device" or operator.takes_device):
            args, kwargs = with_argument(operator, args, kwargs, name, value)
    try:
        result = operator.overload._op(*args, **kwargs)
    except Exception:  # the shape depends on values, or the arguments are wrong, which the kernel will say
        floats = {each.dtype for each in twins if each.dtype.is_floating_point}
        is_other = len(floats) == 1 and torch.bfloat16 not in floats
        return _make_plan(operator, *given, floats.pop()) if is_other else _Plan(None)
    numbers = {id(each): number for number, each in enumerate(twins)}
    owners = {storage_of(each)._cdata: number for number, each in enumerate(twins)}

    def describe(tensor: Tensor) -> _New | _Given | _View:
        if id(tensor) in numbers:
            return _Given(numbers[id(tensor)], tuple(tensor.shape))
        if (owner := owners.get(storage_of(tensor)._cdata)) is not None:
            return _View(owner, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
        return _New(tuple(tensor.shape), tensor.stride(), (tensor.dtype is torch.bfloat16 and as_bf16) or tensor.dtype)

    parts = list(map(describe, tensors_in(result)))
    # torch's own operators that give a view do nothing else. Those of FSDP also fill it.
    if operator.namespace == "aten" and any(isinstance(part, _View) for part in parts):
        return _Plan(None, is_view=True)
    return _Plan(_mapped(result, describe), any(isinstance(part, _New) and part.is_hollow for part in parts))


def _build(part: _New | _Given | _View, tensors: list[Tensor]) -> Tensor:
    if isinstance(part, _New):
        return hollow.make(*part)
    tensor = tensors[part.number]
    if isinstance(part, _View):
        return tensor.as_strided(part.shape, part.strides, tensor.storage_offset() + part.offset)
    return tensor if tensor.shape == part.shape else _aten.resize_.default(tensor, part.shape)


def _zeros_for(tensor: Tensor) -> Tensor:
    return hollow.make((), (), tensor.dtype).expand(tensor.shape) if hollow.is_hollow(tensor) else tensor


def _on_zeros(operator: Operator, kernel: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    if written := [argument(operator, args, kwargs, each.name) for each in operator.tensors if each.written]:
        if not operator.allocates:
            return written[0] if len(operator.overload._schema.returns) == 1 else tuple(written)
    elif torch.Tag.dynamic_output_shape in operator.overload.tags:
        hollow.assume(_NONE_SELECTED)
    args, kwargs = _mapped((args, kwargs), _zeros_for)
    return kernel(*args, **kwargs)


def _without_masks(indices: list[Tensor | None]) -> list[Tensor | None]:
    """A meta kernel cannot count what a mask selects."""
    plain: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype is not torch.bool:
            plain.append(index)
            continue
        if hollow.is_hollow(index):
            hollow.assume(_NONE_SELECTED)
        plain += _zeros_for(index if index.dim() else index[None]).nonzero().unbind(1)
    return plain


def _spread(operator: Operator, args: Args, kwargs: Kwargs, result: Any) -> Any:
    """Scores that were not computed all tie, which would send every token to the same experts."""
    if operator.family != "topk" or args[0].dim() < 2 or not args[0].is_floating_point() or not args[0].numel():
        return result
    scores, (values, indices) = args[0], result
    if not hollow.is_hollow(scores) and bool((scores != scores[(0,) * (scores.dim() - 1)]).any()):
        return result
    axis = argument(operator, args, kwargs, "dim")
    moved = indices.movedim(axis := -1 if axis is None else axis, -1)
    moved.copy_(_aten.arange.default(moved.numel(), device=_CPU).view(moved.shape) % scores.size(axis))
    vars(storage_of(indices)).pop("is_hollow", None)
    hollow.assume(_SPREAD)
    return values, indices
