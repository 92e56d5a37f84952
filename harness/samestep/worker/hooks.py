"""Wrapping functions of torch and the libraries, so as to see them being called."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import Any

from samestep.worker.refusals import Unsupported, own_work

#: By the identity of a function, the modules that took it by `from ... import` before it could be wrapped.
_importers: dict[int, list[tuple[dict[str, Any], str]]] = collections.defaultdict(list)


def around(owner: Any, name: str, wrapper: Callable[..., Any], *, if_present: bool = False) -> None:
    """Replace a function or method by `wrapper`, which is given the original and then its arguments.

    A missing target ends the run with an error, since a hook that does nothing would turn a fault into a pass. Give
    `if_present` only where the releases that lack the target do its work through another that is hooked too.
    """
    original = getattr(owner, name, None)
    if original is None and if_present:
        return
    if original is None:
        with own_work("set a hook"):
            where = getattr(owner, "__name__", type(owner).__name__)
            raise Unsupported(f"samestep has to watch {where}.{name}, which this release of the library does not have")

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)
    if isinstance(owner, ModuleType) and id(original) in _importers:
        _importers[id(wrapped)] = _importers.pop(id(original))
        for namespace, alias in _importers[id(wrapped)]:
            namespace[alias] = wrapped


def after(owner: Any, name: str, action: Callable[[Any], object]) -> None:
    """Call `action` with the instance each time that a method has returned."""

    def call_and_act(original: Callable[..., Any], instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(instance, *args, **kwargs)
        with own_work(f"follow {name}"):
            action(instance)
        return result

    around(owner, name, call_and_act)


def note_imported_functions(modules: Iterable[object]) -> None:
    """Let later hooks reach the functions that these modules have taken from others, as the fork server's have."""
    for namespace in (vars(module) for module in modules if isinstance(module, ModuleType)):
        for name, value in list(namespace.items()):
            if type(value) is FunctionType and value.__module__ != namespace.get("__name__"):
                _importers[id(value)].append((namespace, name))
