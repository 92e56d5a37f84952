"""Replacing attributes of torch, now or when a module is first imported."""

from __future__ import annotations

import contextlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Surround = Callable[[ModuleType], contextlib.AbstractContextManager[Any]]


def replace(package: ModuleType, replacements: dict[str, Any], within: ModuleType | None = None) -> None:
    """Replace each name that this release has, also in the submodules (or those of `within`) that import it."""
    prefix = (within or package).__name__ + "."
    modules = [package, *(module for name, module in list(sys.modules.items()) if name.startswith(prefix) and module)]
    for name, replacement in replacements.items():
        original = vars(package).get(name)
        for module in modules if original is not None else ():
            if vars(module).get(name) is original:
                setattr(module, name, replacement)


def stand_in(real: type, construct: Callable[..., Any]) -> type:
    """A class that passes for `real`, which C++ has sealed, but builds instances with `construct`."""

    class StandIn(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return construct(*args, **kwargs)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, real)

        def __subclasscheck__(cls, subclass: type) -> bool:
            return subclass is cls or issubclass(subclass, real)

        def __getattr__(cls, name: str) -> Any:
            return getattr(real, name)

        # Tables keyed by type, such as those of pickle and torch.library, must find either class.
        def __eq__(cls, other: object) -> bool:
            return other is cls or other is real

        def __hash__(cls) -> int:
            return hash(real)

    return StandIn(real.__name__, (), {"__module__": "torch", "__doc__": real.__doc__})


def around_import(name: str, surround: Surround) -> None:
    """Run the body of module `name`, whenever it is first imported, inside the context that `surround` makes."""
    sys.meta_path.insert(0, _Finder(name, surround))


def after_import(name: str, adjust: Callable[[ModuleType], None]) -> None:
    if sys.modules.get(name) is not None:
        adjust(sys.modules[name])
        return

    def surround(module: ModuleType) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        stack.push(lambda error, *_: None if error else adjust(module))
        return stack

    around_import(name, surround)


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, surround: Surround) -> None:
        self._name = name
        self._surround = surround
        self._searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._surround)
        return spec


class _Loader(importlib.abc.Loader):
    def __init__(self, loader: importlib.abc.Loader, surround: Surround) -> None:
        self._loader = loader
        self._surround = surround

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        with self._surround(module):
            self._loader.exec_module(module)
