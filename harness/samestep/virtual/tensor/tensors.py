"""The methods by which a tensor tells its device or moves to another.

They are patched on the class: a torch function mode would be switched off inside `backward`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function_unary

from samestep.virtual.core import devices, labels, violations
from samestep.virtual.core.known_devices import CPU, META, Device
from samestep.virtual.core.labels import ORDINARY, Tensor, TensorBase, device_of, storage_of
from samestep.virtual.core.sites import caller
from samestep.virtual.tensor import fakes, gradients

_parse_to = torch._C._nn._parse_to
_import_dlpack = torch.from_dlpack
_DEVICE_POSITION = 7  # among the arguments of `_make_wrapper_subclass`
_MASK_DTYPES = (torch.bool, torch.uint8)


def replace_method(name: str, implementation: Callable[..., Any]) -> None:
    """Replace a tensor method. As with torch's own methods, subclasses and modes see the call first."""

    def method(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if has_torch_function_unary(tensor):
            return handle_torch_function(method, (tensor,), tensor, *args, **kwargs)
        return implementation(tensor, *args, **kwargs)

    original = getattr(torch.Tensor, name)
    method.__name__, method.__qualname__, method.__module__ = name, f"Tensor.{name}", "torch"
    method.__doc__ = original.__doc__
    setattr(torch.Tensor, name, method)
    allowed_while_lazy = torch.nn.parameter.UninitializedTensorMixin._allowed_methods
    if original in allowed_while_lazy:
        allowed_while_lazy.append(method)


def _device(tensor: Tensor) -> Device:
    try:
        device = storage_of(tensor).virtual_label.device if type(tensor) in ORDINARY else None
    except (AttributeError, RuntimeError):
        device = None
    return device or device_of(tensor)


def _is_cuda(tensor: Tensor) -> bool:
    return bool(_device(tensor).type == "cuda")


def _get_device(tensor: Tensor) -> int:
    index = _device(tensor).index
    return -1 if index is None else int(index)


def _parse_move(*args: Any, **kwargs: Any) -> tuple[Device | None, Any, bool, Any]:
    """The device, dtype, `non_blocking` and memory format that the arguments of `to` ask for."""
    for name in ("other", "tensor"):
        if name in kwargs:
            args = (kwargs.pop(name), *args)
    if args and isinstance(args[0], torch.Tensor):
        args = (_device(args[0]), args[0].dtype, *args[1:])
    elif args and hasattr(args[0], "__index__") and not isinstance(args[0], bool):
        args = (devices.parse(args[0]), *args[1:])
    if hasattr(kwargs.get("device"), "__index__"):
        kwargs["device"] = devices.parse(kwargs["device"])
    with torch._C.DisableTorchFunction():
        return _parse_to(*args, **kwargs)  # type: ignore[no-any-return]


def _to(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if args and type(args[0]) is torch.dtype:
        return TensorBase.to(tensor, *args, **kwargs)
    copy = kwargs.pop("copy", False)
    if len(args) == (3 if args and isinstance(args[0], torch.Tensor) else 4):
        args, copy = args[:-1], args[-1]
    asked, dtype, non_blocking, memory_format = _parse_move(*args, **kwargs)
    options = {} if memory_format is None else {"memory_format": memory_format}
    if asked is not None:
        target, label = devices.resolve(asked), labels.label_of(tensor)
        if label.device is None and label.presumed is target:
            labels.attach(tensor, labels.Label(target, label.site))
        elif label.device is not target:
            moved = gradients.move(tensor, target, dtype, **options)
            return labels.pin(moved) if non_blocking and target is CPU and label.device else moved
    return TensorBase.to(tensor, dtype=dtype, copy=copy, **options)


# Subclasses override `to` in terms of `cuda` and the other way round, so these call `_to` and never the method.
def _cuda(tensor: Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> Tensor:
    target = devices.parse("cuda" if device is None else device)
    if target.type != "cuda":
        raise RuntimeError("Invalid device, must be cuda device")
    return _to(tensor, target, **options)


def _cpu(tensor: Tensor, memory_format: Any = torch.preserve_format) -> Tensor:
    return _to(tensor, CPU, memory_format=memory_format)


def _type_as(tensor: Tensor, other: Tensor) -> Tensor:
    return _to(tensor, other)


def _type(tensor: Tensor, dtype: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    if dtype is None:
        name = TensorBase.type(tensor)
        return name.replace("torch.", "torch.cuda.", 1) if _is_cuda(tensor) else name
    if isinstance(dtype, torch.dtype) or _device(tensor) is META:
        return TensorBase.type(tensor, dtype, non_blocking, **options)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    converted = TensorBase.type(tensor, name.replace(".cuda.", ".", 1), non_blocking, **options)
    if ".cuda." not in name:
        return _to(converted, CPU)
    return converted if _is_cuda(tensor) else _to(converted, devices.cuda())


def _numpy(tensor: Tensor, *, force: bool = False) -> Any:
    device = labels.label_of(tensor).device
    if device is not None and device.type == "cuda":
        if not force:
            error = TypeError(
                f"can't convert {device} device type tensor to numpy. "
                "Use Tensor.cpu() to copy the tensor to host memory first."
            )
            violations.report(error, "numpy", f"numpy got a tensor on {device}", [tensor])
        tensor = _to(tensor, CPU)
    return TensorBase.numpy(tensor, force=force)


def _pin_memory(tensor: Tensor, device: Any = None) -> Tensor:
    if _is_cuda(tensor):
        error = RuntimeError(f"cannot pin '{_type(tensor)}' only dense CPU tensors can be pinned")
        violations.report(error, "pin_memory", f"pin_memory got a tensor on {_device(tensor)}", [tensor])
        return tensor
    devices.initialize()
    return tensor if _is_pinned(tensor) else labels.pin(TensorBase.clone(tensor))


def _is_pinned(tensor: Tensor, device: Any = None) -> bool:
    return labels.is_pinned(labels.holder(tensor))


def _record_stream(tensor: Tensor, stream: Any) -> None:
    if labels.label_of(tensor).device is CPU:
        error = NotImplementedError("Could not run 'aten::record_stream' with arguments from the 'CPU' backend.")
        violations.report(error, "record_stream", "record_stream got a tensor on cpu", [tensor])


def _set_item(tensor: Tensor, index: Any, value: Any) -> None:
    """Move masks to the tensor before an assignment. CUDA does so, but C++ sees one device and would not."""
    parts = index if type(index) is tuple else (index,)
    if any(isinstance(part, torch.Tensor) and part.dtype in _MASK_DTYPES for part in parts):
        device = _device(tensor)
        parts = tuple(part.to(device) if isinstance(part, torch.Tensor) else part for part in parts)
        index = parts if type(index) is tuple else parts[0]
    if torch._C._are_functorch_transforms_active() and getattr(value, "ndim", 0) == 0 and _is_cuda(tensor):
        # vmap's rule does the same for a scalar, before it gives that a batch dimension.
        value = torch.as_tensor(value, dtype=tensor.dtype, device=_device(tensor))
    TensorBase.__setitem__(tensor, index, value)


def _as_subclass(tensor: Tensor, cls: type) -> Tensor:
    """Make the alias outside the dispatch mode, since older releases cannot subclass a tensor that it has seen."""
    with torch._C._DisableTorchDispatch() if type(tensor) in ORDINARY else contextlib.nullcontext():
        return TensorBase.as_subclass(tensor, cls)


def _from_dlpack(source: Any, *args: Any, **kwargs: Any) -> Tensor:
    if isinstance(source, torch.Tensor) and _is_cuda(source) and not args and not any(kwargs.values()):
        return source.detach()
    return _import_dlpack(source, *args, **kwargs)


def _wrapper_subclass(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Subclasses such as DTensor copy the device of what they wrap into C++, which must not see CUDA."""

    @functools.wraps(make)
    def wrapper(*args: Any, **kwargs: Any) -> Tensor:
        by_position = len(args) > _DEVICE_POSITION
        asked = args[_DEVICE_POSITION] if by_position else kwargs.get("device")
        device = None if asked is None else devices.resolve(asked)
        if device is None or device.type != "cuda":
            return make(*args, **kwargs)
        shown = devices.carrier(device) if fakes.in_use() else CPU  # as C++ sees the tensors inside
        if by_position:
            made = make(*args[:_DEVICE_POSITION], shown, *args[_DEVICE_POSITION + 1 :], **kwargs)
        else:
            made = make(*args, **{**kwargs, "device": shown})
        if shown is CPU and not hasattr(type(made), "__tensor_flatten__"):
            storage_of(made).virtual_label = labels.Label(device, caller())  # the memory is that of its contents
        return made

    return wrapper


def _zeroing(to_empty: Callable[..., Any]) -> Callable[..., Any]:
    """Memory that a GPU gives a process for the first time reads as zeros, where the host's holds anything."""

    @functools.wraps(to_empty)
    def wrapper(module: Any, *args: Any, **kwargs: Any) -> Any:
        made, recurse = to_empty(module, *args, **kwargs), kwargs.get("recurse", True)
        for tensor in (*module.parameters(recurse), *module.buffers(recurse)):
            own = getattr(tensor, "_local_tensor", tensor)
            if type(own) in ORDINARY and _is_cuda(own):
                own.data.zero_()
        return made

    return wrapper


def install() -> None:
    torch.nn.Module.to_empty = _zeroing(torch.nn.Module.to_empty)
    for method in (_to, _cuda, _cpu, _type_as, _type, _numpy, _pin_memory, _is_pinned, _record_stream):
        replace_method(method.__name__.removeprefix("_"), method)
    torch.Tensor.device = labels.TensorProperty("device", _device)
    torch.Tensor.is_cuda = labels.TensorProperty("is_cuda", _is_cuda)
    torch.Tensor.is_cpu = labels.TensorProperty("is_cpu", lambda tensor: _device(tensor) is CPU)
    torch.Tensor.get_device = _get_device
    torch.Tensor.as_subclass = _as_subclass
    torch.Tensor.__setitem__ = _set_item
    torch.Tensor._make_wrapper_subclass = staticmethod(_wrapper_subclass(TensorBase._make_wrapper_subclass))
    torch.from_dlpack = torch.utils.dlpack.from_dlpack = _from_dlpack
    torch.get_device = _get_device
    torch._C._nn._parse_to = _parse_move
