"""The config classes that a run uses, and the defaults of their arguments in this stack."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import importlib
import os
from collections.abc import Iterable
from typing import Any
from unittest import mock

from samestep.records.usage import Defaults

_LIBRARIES = ("transformers", "trl", "peft", "accelerate")
_SUFFIXES = ("Config", "Configuration", "Arguments", "Plugin")


def config_classes(classes: Iterable[type]) -> list[str]:
    """Name the libraries' config classes among `classes`. A user's subclass stands for the class that it extends."""
    found = (next(filter(_is_config, kind.__mro__), None) for kind in classes if dataclasses.is_dataclass(kind))
    return sorted({f"{kind.__module__}:{kind.__name__}" for kind in found if kind})


def _is_config(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in _LIBRARIES and kind.__name__.endswith(_SUFFIXES)


def read_defaults(names: Iterable[str], output_dir: str) -> Defaults:
    """Return the defaults of each class that this stack has as a dataclass. It may have moved within its library."""
    classes = {name: _find(*name.split(":")) for name in names}
    return {name: _defaults(kind, output_dir) for name, kind in classes.items() if dataclasses.is_dataclass(kind)}


def _find(module: str, name: str) -> Any:
    for place in (module, module.partition(".")[0]):
        with contextlib.suppress(ImportError, AttributeError):
            return getattr(importlib.import_module(place), name)
    return None


def _defaults(kind: Any, output_dir: str) -> dict[str, Any]:
    fields = [field for field in dataclasses.fields(kind) if field.init and not field.name.startswith("_")]
    defaults = {
        field.name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        for field in fields
    }
    # A default of None often stands for a switch or a number that the constructor fills in.
    with contextlib.suppress(Exception), mock.patch.dict(os.environ):
        made = vars(kind(**({"output_dir": output_dir} if "output_dir" in defaults else {})))
        unset = [name for name, value in defaults.items() if value is None]
        defaults |= {name: made[name] for name in unset if isinstance(made.get(name), int | float)}
    return {name: _plain(value) for name, value in defaults.items()}


def _plain(value: Any) -> Any:
    """Return a value that JSON can hold, and that is equal in every process."""
    if isinstance(value, enum.Enum):
        return _plain(value.value)
    if value is dataclasses.MISSING:
        return "(required)"
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or isinstance(value, int | float | str):
        return value
    return str(value) if type(value).__module__ == "torch" else type(value).__name__
