"""The names by which a program knows its parameters and buffers, found on the call stack."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch

from samestep.virtual.core import labels
from samestep.virtual.core.labels import Tensor

# Attributes that torch's wrappers add to a path, and that no user wrote.
_WRAPPER_ATTRIBUTES = {"_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"}


def module_tensor_names(tensors: Sequence[Tensor], innermost: FrameType) -> list[str | None]:
    """For each tensor, a name such as `ref_model.embed.weight` if it is, or views, a parameter or buffer."""
    names: list[str | None] = [None] * len(tensors)
    storages = [labels.holder(tensor) for tensor in tensors]
    searched: set[int] = set()
    for root, module in _modules_in_scope(innermost):
        if id(module) in searched:
            continue
        searched.add(id(module))
        owned = list(_owned_tensors(module, searched))
        for position, (tensor, storage) in enumerate(zip(tensors, storages, strict=True)):
            if names[position] is None and owned:
                same = (path for path, candidate in owned if candidate is tensor)
                viewed = (
                    path for path, candidate in owned if storage is not None and labels.holder(candidate) is storage
                )
                path = next(same, None) or next(viewed, None)
                names[position] = path and f"{root}.{path}"
    return names


def _modules_in_scope(innermost: FrameType) -> Iterator[tuple[str, Any]]:
    """Yield the modules on the stack, outer frames first, since `ref_model` is only `self` further in."""
    frames: list[FrameType] = []
    frame: FrameType | None = innermost
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    for frame in reversed(frames):
        variables = dict(frame.f_locals)
        owner = variables.pop("self", None)
        if _is_module(owner):
            variables[type(owner).__name__] = owner
        elif owner is not None:
            variables = {**getattr(owner, "__dict__", {}), **variables}
        yield from ((name, value) for name, value in variables.items() if _is_module(value))


def _is_module(value: Any) -> bool:
    # `isinstance` would wake lazy proxies, and a module under construction has no children yet.
    return issubclass(type(value), torch.nn.Module) and "_modules" in vars(value)


def _owned_tensors(root: Any, searched: set[int]) -> Iterator[tuple[str, Tensor]]:
    # The dictionaries are read directly because ZeRO-3 and FSDP act on attribute access.
    for prefix, module in torch.nn.Module.named_modules(root):
        searched.add(id(module))
        steps = [step for step in prefix.split(".") if step and step not in _WRAPPER_ATTRIBUTES]
        for name, tensor in [*module._parameters.items(), *module._buffers.items()]:
            if tensor is not None:
                yield ".".join([*steps, name]), tensor
