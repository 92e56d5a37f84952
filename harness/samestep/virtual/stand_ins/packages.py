"""Packages that samestep makes up, so that programs can import what only a machine with a GPU would have installed."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.metadata
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any


@dataclass(frozen=True)
class Package:
    """A made-up package. It hides an installed one of the same name."""

    name: str
    version: str
    #: Fills each module as it is imported.
    fill: Callable[[ModuleType], None]
    #: The submodules that exist, or None if every name does.
    submodules: Sequence[str] | None = None
    #: Whether `importlib.metadata` lists the package as installed.
    is_listed: bool = True


provided: dict[str, Package] = {}


def provide(package: Package) -> None:
    if not provided:
        sys.meta_path.insert(0, _Finder())
    provided[package.name] = package


def is_installed(name: str) -> bool:
    """Return whether the environment itself has the package, without importing it."""
    finders = (finder for finder in sys.meta_path if not isinstance(finder, _Finder))
    specs = (finder.find_spec(name, None) for finder in finders if hasattr(finder, "find_spec"))
    return any(spec and spec.origin for spec in specs)  # a bare folder of that name has no origin


def export(module: ModuleType, implementation: str) -> None:
    """Give `module` the public names of one of this folder's modules, which is imported only now as it needs torch."""
    source = importlib.import_module(f"{__package__}.{implementation}")
    vars(module).update({name: getattr(source, name) for name in source.__all__})


def answer_any_name(module: ModuleType, make: Callable[[str], Any]) -> None:
    """Let `module` answer each name that it lacks with what `make` returns for the full name."""

    def answer(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return vars(module).setdefault(name, make(f"{module.__name__}.{name}"))

    vars(module)["__getattr__"] = answer


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, package: Package) -> None:
        self._package = package

    def read_text(self, filename: str) -> str | None:
        name = self._package.name
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {self._package.version}\n"
        return {"METADATA": metadata, "top_level.txt": name}.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        top, _, rest = name.partition(".")
        package = provided.get(top)
        if package is None or (rest and package.submodules is not None and rest not in package.submodules):
            return None
        return ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        package = provided[module.__name__.partition(".")[0]]
        vars(module)["__version__"] = package.version
        package.fill(module)

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        wanted = re.sub(r"[-.]", "_", getattr(context, "name", None) or "").lower()
        if "path" not in getattr(context, "__dict__", ()):  # otherwise the caller asks about certain folders
            for package in provided.values():
                if package.is_listed and wanted in ("", package.name):
                    yield _Distribution(package)
