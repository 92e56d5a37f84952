"""TorchScript runs eagerly, since scripted code would ask C++ for its devices, and be told the CPU."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch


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
    torch.jit._state.enable()
    try:
        return getattr(getattr(torch.jit, how)(*inputs, **options), method)(*args, **kwargs)
    finally:
        torch.jit._state.disable()
