"""Fake tensors, with which `torch.export` and DTensor work out shapes. They keep their own device, and need no label.

Python sees a fake tensor's GPU as it is. C++ would ask the driver about that GPU, so it is told the carrier.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from samestep.virtual.core import devices, patching
from samestep.virtual.core.known_devices import CPU, Device
from samestep.virtual.core.labels import Tensor, TensorBase

_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE
_DEVICE_QUERY = torch.ops.prim.device.default


def in_use() -> bool:
    """Return whether operators make fake tensors in this thread now."""
    return torch._C._get_dispatch_mode(_FAKE_MODE) is not None


def _for_fakes(value: Any) -> Any:
    return (devices.carried(value) or value) if isinstance(value, torch.device) else value


def _for_graphs(value: Any) -> Any:
    """A graph keeps the carrier of the CPU, without which its copy to the CPU would do nothing when it is run."""
    return value if _for_fakes(value) is CPU else _for_fakes(value)


def _for_cpp(device: Device) -> Device:
    return devices.carrier(device) if device.type == "cuda" else device


def _translating(dispatch: Any, spell: Callable[[Any], Any] = _for_fakes) -> Any:
    def translate(owner: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {name: spell(value) for name, value in (kwargs or {}).items()}
        result = dispatch(owner, func, types, tuple(map(spell, args)), kwargs)
        return _for_cpp(result) if func is _DEVICE_QUERY else result

    return translate


def _make_subclass(*args: Any, **kwargs: Any) -> Tensor:
    if "device_for_backend_keys" in kwargs and devices.parse(kwargs["device_for_backend_keys"]).type == "cuda":
        kwargs["device_for_backend_keys"] = CPU
    return TensorBase._make_subclass(*args, **kwargs)


def _translate_graphs(proxy_tensor: ModuleType) -> None:
    """C++ passes a fake tensor's carrier on to other operators, and a traced graph must name the GPU instead."""
    mode = proxy_tensor.ProxyTorchDispatchMode
    mode.__torch_dispatch__ = _translating(mode.__torch_dispatch__, _for_graphs)


def install() -> None:
    patching.after_import("torch.fx.experimental.proxy_tensor", _translate_graphs)
    torch.Tensor._make_subclass = staticmethod(_make_subclass)
    FakeTensorMode.__torch_dispatch__ = _translating(FakeTensorMode.__torch_dispatch__)
    FakeTensor.__torch_dispatch__ = classmethod(_translating(FakeTensor.__torch_dispatch__.__func__))
    # Otherwise the mode would copy small constants to the GPU for real. C++ needs no guard for a device it never sees.
    FakeTensorMode.avoid_device_init = True
    torch._C._ensureCUDADeviceGuardSet = lambda: None
