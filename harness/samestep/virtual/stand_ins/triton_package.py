"""Triton can be imported in every stack, and libraries that ask whether it is there are told that it is not.

Those libraries then take their plain paths, which are much faster than interpreted kernels. Where Triton is not
installed, a made-up package lets kernels be defined, and refuses to launch them.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from samestep.virtual.core.refusals import refuse
from samestep.virtual.stand_ins import packages

#: Set to 1, this variable makes libraries find an installed Triton, and so launch their kernels in its interpreter.
SHOW_VARIABLE = "SAMESTEP_TRITON"
_VERSION = "3.7.0"


class _Name(type):
    """Any name of Triton's. It is a class, so that it can be annotated with, derived from and tested for."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _name(f"{cls.__qualname__}.{name}")

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls.__module__ != __name__:
            return super().__call__(*args, **kwargs)  # a class of the program's own
        # As a decorator it changes nothing. `tl.constexpr(4)` is as good as 4 outside a kernel.
        return args[0] if len(args) == 1 and not kwargs and not isinstance(args[0], dict | list) else cls

    def __iter__(cls) -> Iterator[Any]:
        return iter(())


@functools.cache
def _name(path: str) -> Any:
    return _Name(path, (), {"__module__": __name__, "__init__": lambda *args, **kwargs: None})


class _Kernel:
    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self.fn = function
        what = f"The Triton kernel {function.__module__}.{function.__qualname__}"
        self.run = refuse(what, "Add --with triton to interpret it, or turn off the option that launches it.")

    def __getitem__(self, grid: Any) -> Any:
        return self.run

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.run()


def _jit(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    return _jit if function is None else _Kernel(function)


def _fill(module: ModuleType) -> None:
    packages.answer_any_name(module, _name)
    vars(module).update(
        jit=_jit,
        cdiv=lambda total, part: -(-total // part),
        next_power_of_2=lambda number: 1 << (number - 1).bit_length() if number else 0,
    )


def provide() -> bool:
    """Return whether Triton itself is installed."""
    is_installed = packages.is_installed("triton")
    if not is_installed:
        packages.provide(packages.Package("triton", _VERSION, _fill, is_listed=False))
    if not is_installed or os.environ.get(SHOW_VARIABLE) != "1":
        packages.hide_from_searches("triton")
    return is_installed
