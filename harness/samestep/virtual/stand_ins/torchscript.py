"""TorchScript runs eagerly, since scripted code would ask C++ for its devices, and be told the CPU."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import _disable_current_modes

import samestep


def install() -> None:
    torch.jit._state.disable()
    for name in ("script", "trace", "trace_module"):
        if original := getattr(torch.jit, name, None):  # the newest releases have dropped them
            setattr(torch.jit, name, _with_saving(original))


def _with_saving(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def make(*args: Any, **kwargs: Any) -> Any:
        eager = original(*args, **kwargs)
        if isinstance(eager, torch.nn.Module) and not torch.jit._state._enabled:
            for method in ("save", "save_to_buffer"):
                if not hasattr(type(eager), method):
                    vars(eager)[method] = functools.partial(_compile_and_call, original.__name__, args, kwargs, method)
        return eager

    return make


def _compile_and_call(how: str, inputs: Any, options: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
    """Only a module that is saved needs compiling, and the result is never run here."""
    with contextlib.ExitStack() as stack:
        # TorchScript knows torch's functions by their identity, and cannot compile samestep's wrappers of them.
        for owner in (torch, torch.nn.functional, torch._C._nn):
            for name, function in [each for each in vars(owner).items() if _is_ours(each[1])]:
                stack.enter_context(mock.patch.object(owner, name, inspect.unwrap(function, stop=_is_theirs)))
        stack.enter_context(_disable_current_modes())  # a trace follows tensors, which virtual devices replace
        stack.enter_context(torch._C.DisableTorchFunction())
        stack.callback(torch.jit._state.disable)
        torch.jit._state.enable()
        return getattr(getattr(torch.jit, how)(*inputs, **options), method)(*args, **kwargs)


def _is_ours(function: Any) -> bool:
    return inspect.isfunction(function) and function.__code__.co_filename.startswith(samestep.__path__[0])


def _is_theirs(function: Any) -> bool:
    return not _is_ours(function)
