"""Gradients across devices. Autograd sees one CPU, so it neither moves gradients back nor checks where they are."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.hooks import unserializable_hook

from samestep.virtual.core import devices, labels, violations
from samestep.virtual.core.known_devices import META, Device
from samestep.virtual.core.labels import Tensor, TensorBase
from samestep.virtual.core.operators import Operand

_grad, _data = TensorBase.grad, TensorBase.data


def move(tensor: Tensor, device: Device, dtype: Any = None, **options: Any) -> Tensor:
    """A copy of `tensor` on `device`, whose gradient returns to where `tensor` is."""
    source = labels.device_of(tensor)
    with torch._C.DisableTorchFunction():  # it would hand the carrier back to the patched method
        moved = TensorBase.to(tensor, devices.for_dispatch(device), dtype, copy=True, **options)
    if moved.requires_grad and moved.grad_fn is not None and device is not META:
        moved.grad_fn.register_hook(lambda gradients, _: (_deliver(gradients[0], source), *gradients[1:]))
    return moved


def _deliver(gradient: Tensor | None, device: Device) -> Tensor | None:
    if gradient is None or labels.label_of(gradient).device is device:
        return gradient
    return move(gradient, device)


def route_back(operands: Sequence[Operand], device: Device) -> None:
    """An operator that runs on `device` has lawfully read `operands` from elsewhere: return their gradients there."""
    if not torch.is_grad_enabled():
        return
    for operand in operands:
        tensor = operand.tensor
        if operand.device is device or not tensor.requires_grad:
            continue
        if not tensor.is_leaf:
            tensor.register_hook(unserializable_hook(functools.partial(_deliver, device=operand.device)))
        elif not any(isinstance(hook, _ToLeaf) for hook in (tensor._backward_hooks or {}).values()):
            tensor.register_hook(_ToLeaf(tensor))


class _ToLeaf:
    """A hook that brings a gradient to its leaf's device, which it looks up each time because a leaf can move."""

    __name__ = "to_leaf"
    __torch_unserializable__ = True

    def __init__(self, leaf: Tensor) -> None:
        self._leaf = weakref.ref(leaf)

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        leaf = self._leaf()
        return gradient if leaf is None else _deliver(gradient, labels.device_of(leaf))


def _set_grad(tensor: Tensor, gradient: Tensor | None) -> None:
    if isinstance(gradient, torch.Tensor):
        own, theirs = labels.label_of(tensor).device, labels.label_of(gradient).device
        if own is not None and theirs is None:
            labels.place(gradient, own)
        elif own is not None and theirs is not None and own is not theirs and META not in (own, theirs):
            if own.type == theirs.type:
                message = (
                    f"attempting to assign a gradient located on device with index '{theirs.index}' to a tensor "
                    f"located on device with index '{own.index}'. "
                )
            else:
                message = (
                    f"attempting to assign a gradient with device type '{theirs.type}' to a tensor with device type "
                    f"'{own.type}'. "
                )
            error = RuntimeError(message + "Please ensure that the gradient and the tensor are on the same device")
            violations.report(
                error, "grad", f"a gradient on {theirs} was assigned to a tensor on {own}", [tensor, gradient]
            )
    _grad.__set__(tensor, gradient)


def _set_data(tensor: Tensor, data: Tensor) -> None:
    """On another device, a leaf gets a new gradient accumulator, without the hooks that DDP has put on the old one.

    C++ sees no change of device here, but does the same for a change of type.
    """
    if type(tensor) in labels.ORDINARY and type(data) in labels.ORDINARY and tensor.requires_grad:
        own, theirs = labels.label_of(tensor).device, labels.label_of(data).device
        if (
            own is not theirs
            and None not in (own, theirs)
            and META not in (own, theirs)
            and data.layout is torch.strided
        ):
            with torch._C._DisableTorchDispatch():
                _data.__set__(tensor, TensorBase.new_empty(data, 0, dtype=torch.complex128))
    _data.__set__(tensor, data)


def _validated(gradient: Any, source: Tensor | None, device: Device | None, message: str) -> Any:
    """Treat a gradient that is not on `device` as autograd does: move it if it is 0-dim, or else refuse it."""
    actual = labels.label_of(gradient).device if isinstance(gradient, torch.Tensor) else None
    if actual is None or device is None or actual is device or META in (actual, device):
        return gradient
    if gradient.dim() > 0:
        error = RuntimeError(f"{message} - expected device {device} but got {actual}")
        summary = f"backward got a gradient on {actual} for a tensor on {device}"
        violations.report(error, "backward", summary, [gradient] if source is None else [source, gradient])
    return move(gradient, device)


def _check_initial_gradients() -> None:
    make_grads = torch.autograd._make_grads

    @functools.wraps(make_grads)
    def checked(outputs: Sequence[Any], *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return tuple(
            _validated(gradient, output, labels.label_of(output).device, f"invalid gradient at index {index}")
            if isinstance(output, torch.Tensor)
            else gradient
            for index, (output, gradient) in enumerate(zip(outputs, make_grads(outputs, *args, **kwargs), strict=False))
        )

    torch.autograd._make_grads = checked


def _check_custom_functions() -> None:
    apply = vars(torch.autograd.Function)["apply"]

    def apply_and_check(cls: type, *args: Any, **kwargs: Any) -> Any:
        inputs = [value for value in args if isinstance(value, torch.Tensor)]
        due = [labels.label_of(tensor).device if tensor.requires_grad else None for tensor in inputs]
        result = apply.__get__(None, cls)(*args, **kwargs)
        if any(due) and not kwargs:
            outputs = result if isinstance(result, tuple) else (result,)
            nodes = (output.grad_fn for output in outputs if isinstance(output, torch.Tensor))
            node = next((node for node in nodes if getattr(node, "_forward_cls", None) is cls), None)
            if node is not None and len(node.next_functions) == len(due):
                node.register_hook(functools.partial(_validate_returned, cls.__name__, due))
        return result

    apply_and_check.__name__ = "apply"
    torch.autograd.Function.apply = classmethod(apply_and_check)


def _validate_returned(name: str, due: list[Device | None], gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
    return tuple(
        _validated(gradient, None, device, f"Function {name}Backward returned an invalid gradient at index {index}")
        for index, (gradient, device) in enumerate(zip(gradients, due, strict=True))
    )


def install() -> None:
    torch.Tensor.grad = labels.TensorProperty("grad", _grad.__get__, _set_grad, _grad.__delete__)
    torch.Tensor.data = labels.TensorProperty("data", _data.__get__, _set_data)
    _check_initial_gradients()
    _check_custom_functions()
