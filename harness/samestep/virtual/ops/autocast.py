"""CUDA's autocast, whose lists of operators differ from the CPU's.

Casts must happen above autograd, so they are kernels on a spare autocast key, which outranks the CPU's and is
switched on only inside an autocast region. The lists are read from the headers of the installed torch.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from samestep.virtual.core import labels
from samestep.virtual.core.labels import TensorBase
from samestep.virtual.core.operators import SIXTEEN_BITS, tensors_in

Policy = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_HEADER = Path(torch.__file__).parent / "include/ATen/autocast_mode.h"
_Key = torch._C.DispatchKey
#: The dispatch key of the casts.
KEY = _Key.AutocastPrivateUse1
_OURS = torch._C.DispatchKeySet(KEY)
_CPU = torch._C.DispatchKeySet(_Key.AutocastCPU)
_Without = torch._C._ExcludeDispatchKeyGuard

_libraries: list[Any] = []  # registrations end with their library


def _is_eligible(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.is_floating_point()
        and value.dtype is not torch.float64
        and labels.device_of(value).type == "cuda"
    )


def _cast(value: Any, dtype: Any) -> Any:
    if isinstance(value, list):
        return [_cast(item, dtype) for item in value]
    # A helper that C++ made counts as being with the other arguments, which are on a GPU.
    if _is_eligible(value) or (_is_unplaced(value) and value.dtype in (torch.float32, *SIXTEEN_BITS)):
        return TensorBase.to(value, dtype)
    return value


def _is_unplaced(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and labels.label_of(value).device is None


def _run_as(dtype: Any, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return operator(
        *(_cast(value, dtype) for value in args), **{key: _cast(item, dtype) for key, item in kwargs.items()}
    )


def _lower_precision(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _run_as(torch.get_autocast_dtype("cuda"), operator, args, kwargs)


def _full_precision(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _run_as(torch.float32, operator, args, kwargs)


def _full_precision_result(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    position = next(place for place, item in enumerate(operator._schema.arguments) if item.name == "dtype")
    asked = args[position] if position < len(args) else kwargs.get("dtype")
    if asked is None and _is_eligible(args[0]):
        return operator(*args[:position], **{**kwargs, "dtype": torch.float32})
    return operator(*args, **kwargs)


def _widest(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    lower = torch.get_autocast_dtype("cuda")
    dtypes = {tensor.dtype for tensor in tensors_in(args) if _is_eligible(tensor)}
    return _run_as(lower if dtypes <= {lower} else torch.float32, operator, args, kwargs)


def _as_given(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return operator(*args, **kwargs)


def _banned(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    raise RuntimeError(
        "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast.\n"
        "Pass logits to binary_cross_entropy_with_logits or BCEWithLogitsLoss instead."
    )


_LISTS: dict[str, Policy] = {
    "LOWER_PRECISION_FP": _lower_precision,
    "FP32": _full_precision,
    "FP32_SET_OPT_DTYPE": _full_precision_result,
    "PROMOTE": _widest,
}


def _policies() -> dict[str, Policy]:
    header = _HEADER.read_text(encoding="utf-8").replace("\\\n", " ") if _HEADER.is_file() else ""
    policies: dict[str, Policy] = {"binary_cross_entropy": _banned}
    policies |= dict.fromkeys(["norm.Scalar", "norm.ScalarOpt_dim"], _full_precision)
    for title, policy in _LISTS.items():
        listed = re.search(rf"#define AT_FORALL_{title}\(_\)(.*)", header)
        if listed is None:
            raise RuntimeError(f"virtual devices take CUDA's autocast lists from {_HEADER}, which has no {title}")
        for name, variant in re.findall(r" _\((\w+)(?:,\s*(\w+))?\)", listed[1]):
            policies[f"{name}.{variant}" if variant else name] = policy
    # Releases differ on this one. It follows the recording from a GPU, made with torch 2.11.
    return policies | {"rms_norm": _as_given}


def _kernel(operator: Any, policy: Policy | None, keys: Any, *args: Any, **kwargs: Any) -> Any:
    on_gpu = any(labels.device_of(tensor).type == "cuda" for tensor in tensors_in(args))
    with torch._C.DisableTorchFunction():  # subclasses and modes have had their turn
        if on_gpu and policy is not None and torch.is_autocast_enabled("cuda"):
            with _Without(_OURS | _CPU):
                return policy(operator, args, kwargs)
        return operator.redispatch(keys - _OURS - _CPU if on_gpu else keys - _OURS, *args, **kwargs)


def _register() -> None:
    fallback, kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend([fallback, kernels])
    fallback.fallback(torch.library.fallthrough_kernel, KEY.name)
    policies = _policies()
    # The CPU's list is covered too, since its autocast must leave tensors on a GPU alone.
    cast_on_cpu = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCPU")
    for name in {*policies, *(name[6:] for name in cast_on_cpu if name.startswith("aten::"))}:
        packet, _, variant = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), variant or "default")
        kernels.impl(name, functools.partial(_kernel, operator, policies.get(name)), KEY.name, with_keyset=True)


def install() -> None:
    _register()
    set_enabled = torch.set_autocast_enabled

    @functools.wraps(set_enabled)
    def set_autocast_enabled(*args: Any, **kwargs: Any) -> None:
        set_enabled(*args, **kwargs)
        active = torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")
        torch._C._dispatch_tls_set_dispatch_key_included(KEY, active)
        torch._C._dispatch_tls_set_dispatch_key_excluded(KEY, not active)

    torch.set_autocast_enabled = set_autocast_enabled
