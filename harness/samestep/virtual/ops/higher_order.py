"""Higher-order operators, such as `cond`, flex attention and the one around DTensor's random numbers.

Their kernels are Python functions that call other operators, and torch runs them with every dispatch mode taken off.
Here the virtual devices stay on, and those kernels are not told of it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._ops import HigherOrderOperator
from torch.utils import _python_dispatch, _pytree

from samestep.virtual.core import labels, patching
from samestep.virtual.ops import autocast
from samestep.virtual.ops.dispatch import VirtualDevices

_Key = torch._C.DispatchKey
_DENSE = _Key.CompositeExplicitAutograd
_SELF_CONTAINED = (torch.fx.GraphModule, torch._ops.OperatorBase)
_TRACING_MODES = tuple(torch._C._TorchDispatchModeKey.__members__.values())
_current_mode = _python_dispatch._get_current_dispatch_mode
_dispatch = HigherOrderOperator.dispatch


def _is_tracing() -> bool:
    return any(torch._C._get_dispatch_mode(key) is not None for key in _TRACING_MODES)


def _visible_mode() -> Any:
    mode = _current_mode()
    return None if isinstance(mode, VirtualDevices) and not _is_tracing() else mode


def _has_subclass(leaves: list[Any]) -> bool:
    return any(isinstance(leaf, torch.Tensor) and torch._C._dispatch_keys(leaf).has(_Key.Python) for leaf in leaves)


def _on_gpu(leaves: list[Any]) -> bool:
    return any(isinstance(leaf, torch.Tensor) and labels.device_of(leaf).type == "cuda" for leaf in leaves)


def _may_capture_tensors(leaves: list[Any]) -> bool:
    """Dynamo would have turned each function into a graph, and the tensors that it captures into arguments."""
    functions = (leaf for leaf in leaves if callable(leaf) and not isinstance(leaf, _SELF_CONTAINED))
    return any(True for _ in functions) and not (_is_tracing() or _has_subclass(leaves))


def _dispatch_with_devices(operator: Any, key: Any, /, *args: Any, **kwargs: Any) -> Any:
    leaves = _pytree.tree_leaves((args, kwargs))
    skipped = False
    if key == autocast.KEY:
        if _Key.AutocastCUDA in operator.py_kernels and torch.is_autocast_enabled("cuda") and _on_gpu(leaves):
            return operator.py_kernels[_Key.AutocastCUDA](*args, **kwargs)
        skipped = True
    elif key == _Key.Python and isinstance(_current_mode(), VirtualDevices):
        if _is_tracing():
            with _python_dispatch._pop_mode_temporarily():
                return _dispatch(operator, key, *args, **kwargs)
        skipped = not _has_subclass(leaves)
    elif key == _Key.AutogradCPU and _DENSE in operator.py_kernels and _may_capture_tensors(leaves):
        # The operator's own backward knows only its arguments. Autograd follows its plain kernel to captured tensors.
        return operator.py_kernels[_DENSE](*args, **kwargs)
    if not skipped:
        return _dispatch(operator, key, *args, **kwargs)
    later = operator.non_fallthrough_keys & torch._C._dispatch_keyset_full_after(key)
    return operator.dispatch(torch._ops._compute_keyset(args, kwargs, later).highestPriorityTypeId(), *args, **kwargs)


def _trust_compile(flex_attention: Any) -> None:
    """Flex attention warns that it was not compiled, which no program can avoid while `torch.compile` is eager."""
    if hasattr(flex_attention, "_WARNINGS_SHOWN"):
        flex_attention._WARNINGS_SHOWN.add("flex_attention_performance")


def install() -> None:
    HigherOrderOperator.dispatch = _dispatch_with_devices
    patching.replace(_python_dispatch, {"_get_current_dispatch_mode": _visible_mode}, within=torch)
    patching.after_import("torch.nn.attention.flex_attention", _trust_compile)
