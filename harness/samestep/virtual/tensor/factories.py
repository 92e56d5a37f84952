"""The functions that make a tensor on a device of the caller's choice."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._device import DeviceContext, _device_constructors

from samestep.virtual.core import devices, labels, violations
from samestep.virtual.core.known_devices import CPU, META, Device
from samestep.virtual.core.labels import Tensor, TensorBase, device_of
from samestep.virtual.tensor import fakes, tensors

Factory = Callable[..., Tensor]

_FROM_NOTHING = (
    "empty empty_strided empty_permuted zeros ones full eye arange range linspace logspace scalar_tensor rand randn "
    "randint randperm tril_indices triu_indices bartlett_window blackman_window hamming_window hann_window "
    "kaiser_window"
)
_FROM_TENSOR = "empty_like zeros_like ones_like full_like rand_like randn_like randint_like"
_FROM_SELF = "new_empty new_empty_strided new_zeros new_ones new_full"
_SPARSE = (
    "sparse_coo_tensor sparse_csr_tensor sparse_csc_tensor sparse_bsr_tensor sparse_bsc_tensor sparse_compressed_tensor"
)
_set_default_cpu_type = torch.set_default_tensor_type
_LEGACY_TYPES = "Float Double Half BFloat16 Long Int Short Char Byte Bool"


def _default_device() -> Device | None:
    """Return the device that `torch.set_default_device` or `with torch.device(...)` has chosen."""
    for depth in reversed(range(torch._C._len_torch_function_stack())):
        mode = torch._C._get_function_stack_at(depth)
        if isinstance(mode, DeviceContext):
            return mode.device
    return None


def _target(kwargs: dict[str, Any], otherwise: Device) -> Device:
    asked = kwargs.get("device")
    if asked is None:
        asked = _default_device()
    return otherwise if asked is None else devices.resolve(asked)


def _wants_pinning(kwargs: dict[str, Any], device: Device) -> bool:
    if not kwargs.pop("pin_memory", False):
        return False
    if device.type == "cuda":
        error = RuntimeError("Only dense CPU tensors can be pinned")
        violations.report(error, "pin_memory", f"pinned memory was asked for on {device}")
    return device is CPU


def _make(factory: Factory, device: Device, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    pinned = _wants_pinning(kwargs, device)
    kwargs["device"] = devices.for_dispatch(device)
    made = factory(*args, **kwargs)
    return labels.pin(made) if pinned else made


def _from_nothing(factory: Factory) -> Factory:
    def make(*args: Any, **kwargs: Any) -> Tensor:
        out = kwargs.get("out")
        if out is None:
            return _make(factory, _target(kwargs, CPU), args, kwargs)
        kwargs["device"] = META if device_of(out) is META else CPU
        return factory(*args, **kwargs)

    return make


def _from_tensor(factory: Factory) -> Factory:
    def make(*args: Any, **kwargs: Any) -> Tensor:
        if kwargs.get("device") is not None:
            return _make(factory, devices.resolve(kwargs["device"]), args, kwargs)
        if kwargs.get("pin_memory"):
            return _make(factory, device_of(args[0] if args else kwargs["input"]), args, kwargs)
        return factory(*args, **kwargs)

    return make


def _normal(factory: Factory) -> Factory:
    sized = _from_nothing(factory)

    def make(*args: Any, **kwargs: Any) -> Tensor:
        return (sized if len(args) > 2 or "size" in kwargs else factory)(*args, **kwargs)

    return make


def _source(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs.get("data", kwargs.get("obj"))


def _moved(made: Tensor, device: Device, *, is_leaf: bool) -> Tensor:
    moved = torch.Tensor.to(made.detach() if is_leaf else made, device)
    return moved.requires_grad_() if is_leaf else moved


def _placed(made: Tensor, device: Device) -> Tensor:
    """Put a tensor that C++ has just made on `device`. A fake tensor has no label to change, so it is moved."""
    return _moved(made, device, is_leaf=made.requires_grad) if fakes.in_use() else labels.place(made, device)


def _copy_data(factory: Factory, device: Device, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Run a factory that copies data, and label the result, since the dispatch mode does not see the copy."""
    pinned = _wants_pinning(kwargs, device)
    kwargs["device"] = CPU if device.type == "cuda" else device
    made = _placed(factory(*args, **kwargs), device)
    return labels.pin(made) if pinned else made


def _tensor(factory: Factory) -> Factory:
    def make(*args: Any, **kwargs: Any) -> Tensor:
        data = _source(args, kwargs)
        return _copy_data(factory, _target(kwargs, device_of(data) if torch.is_tensor(data) else CPU), args, kwargs)

    return make


def _new_tensor(factory: Factory) -> Factory:
    def make(like: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        asked = kwargs.get("device")
        return _copy_data(factory, device_of(like) if asked is None else devices.resolve(asked), (like, *args), kwargs)

    return make


def _sharing_data(factory: Factory) -> Factory:
    """`as_tensor` and `asarray` share memory with their source, unless it has to change device."""

    def make(*args: Any, **kwargs: Any) -> Tensor:
        kwargs.update(zip(("dtype", "device"), args[1:], strict=False))
        data = _source(args, kwargs)
        origin = device_of(data) if torch.is_tensor(data) else CPU
        device = _target(kwargs, origin)
        kwargs["device"] = META if META in (device, origin) else CPU
        made = factory(*args[:1], **kwargs)
        if device_of(made) is device:
            return made
        return _moved(made, device, is_leaf=made.requires_grad and not (torch.is_tensor(data) and data.requires_grad))

    return make


def _sparse(factory: Factory) -> Factory:
    def make(*args: Any, **kwargs: Any) -> Tensor:
        parts = [value for value in (*args, *kwargs.values()) if torch.is_tensor(value)]
        device = _target(kwargs, device_of(parts[-1]) if parts else CPU)
        if device is META:
            return factory(*args, **{**kwargs, "device": META})
        # Without a device to go to, each tensor stays where it is. Lists of indices follow the values.
        if kwargs.get("device") is None and _default_device() is None:
            found = dict.fromkeys(labels.label_of(part).device or device for part in parts)
            if len(found) > 1:
                message = f"Expected all tensors to be on the same device, but found {' and '.join(map(str, found))}"
                violations.report(RuntimeError(message), factory.__name__, tensors=parts)

        def moved(value: Any) -> Any:
            return torch.Tensor.to(value, device) if torch.is_tensor(value) else value

        keywords = {name: moved(value) for name, value in kwargs.items()}
        args = tuple(map(moved, args))
        # The mode would take the tensors that C++ makes from lists for tensors on the CPU.
        with contextlib.nullcontext() if fakes.in_use() else torch._C._DisableTorchDispatch():
            return _copy_data(factory, device, args, keywords)

    return make


def _new(like: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    asked = kwargs.pop("device", None)
    made = TensorBase.new(like, *args, **kwargs)
    if args and (torch.is_tensor(args[0]) or torch.is_storage(args[0])):
        return made
    return _placed(made, device_of(like) if asked is None else devices.resolve(asked))


def _after_legacy_constructor(tensor: Tensor, *args: Any, **kwargs: Any) -> None:
    """`torch.Tensor(2, 3)` allocates just as C++ does for its helpers, but is on the CPU."""
    if type(tensor) is torch.Tensor and labels.label_of(tensor).device is None:
        labels.place(tensor, CPU)


class _LegacyType(type):
    """The metaclass of `torch.cuda.FloatTensor` and the other legacy tensor types."""

    on_cpu: Any
    dtype: Any
    is_cuda = True
    is_sparse = False

    def __call__(cls, *args: Any, device: Any = None) -> Tensor:
        if args and (torch.is_tensor(args[0]) or torch.is_storage(args[0])):
            return cls.on_cpu(*args)
        return _placed(cls.on_cpu(*args), devices.resolve("cuda" if device is None else device))

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.on_cpu) and bool(value.is_cuda)


def _set_default_tensor_type(kind: Any) -> None:
    name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
    _set_default_cpu_type(name.replace(".cuda.", ".", 1))
    if ".cuda." in name or _default_device() is not None:
        torch.set_default_device("cuda" if ".cuda." in name else None)


def _patch(owner: Any, names: str, wrap: Callable[[Factory], Factory]) -> None:
    for name in names.split():
        factory = getattr(owner, name)
        if owner is torch.Tensor:
            tensors.replace_method(name, wrap(factory))
            continue
        wrapper = functools.update_wrapper(wrap(factory), factory)
        wrapper.__qualname__, wrapper.__module__ = name, owner.__name__  # so that it can be pickled
        setattr(owner, name, wrapper)


def install() -> None:
    _device_constructors()  # caches torch's own functions, by which `DeviceContext` must keep knowing them
    _patch(torch, _FROM_NOTHING, _from_nothing)
    _patch(torch.fft, "fftfreq rfftfreq", _from_nothing)
    _patch(torch, _FROM_TENSOR, _from_tensor)
    _patch(torch.Tensor, _FROM_SELF, _from_tensor)
    _patch(torch, "normal", _normal)
    _patch(torch, "tensor", _tensor)
    _patch(torch.Tensor, "new_tensor", _new_tensor)
    _patch(torch, "as_tensor asarray", _sharing_data)
    _patch(torch, _SPARSE, _sparse)
    tensors.replace_method("new", _new)
    torch.Tensor.__init__ = _after_legacy_constructor
    torch.set_default_tensor_type = _set_default_tensor_type
    for name in (f"{kind}Tensor" for kind in _LEGACY_TYPES.split()):
        on_cpu = getattr(torch, name)
        members = {"on_cpu": on_cpu, "dtype": on_cpu.dtype, "layout": on_cpu.layout, "__module__": "torch.cuda"}
        setattr(torch.cuda, name, _LegacyType(name, (), members))
