"""Packages that samestep makes up, so that programs can import what only a machine with a GPU would have installed."""

from __future__ import annotations

import functools
import importlib
import importlib.abc
import importlib.metadata
import importlib.util
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType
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
    #: For each submodule that `python -m` can run, the module of samestep's that runs in its place.
    programs: Mapping[str, str] = field(default_factory=dict)
    #: Says whether the code that asks for the package just now is to find it.
    exists: Callable[[], bool] | None = None


provided: dict[str, Package] = {}


def provide(package: Package) -> None:
    if not provided:
        sys.meta_path.insert(0, _Finder())
    provided[package.name] = package
    if package.exists:
        hide_from_searches(package.name, package.exists)


def hide_from_searches(hidden: str, unless: Callable[[], bool] = lambda: False) -> None:
    """Tell libraries that ask whether a package is installed that it is not, even once it has been imported."""
    find_spec = importlib.util.find_spec

    @functools.wraps(find_spec)
    def find_others(name: str, package: str | None = None) -> ModuleSpec | None:
        return None if name == hidden and not unless() else find_spec(name, package)

    importlib.util.find_spec = find_others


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
        if not rest and package.exists and not package.exists():
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return ModuleSpec(name, self, is_package=rest not in package.programs)

    def get_code(self, name: str) -> CodeType:
        top, _, rest = name.partition(".")
        return compile(
            f"__import__('runpy').run_module({provided[top].programs[rest]!r}, None, '__main__')", "<program>", "exec"
        )

    def exec_module(self, module: ModuleType) -> None:
        package = provided[module.__name__.partition(".")[0]]
        vars(module)["__version__"] = package.version
        package.fill(module)

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        wanted = re.sub(r"[-.]", "_", getattr(context, "name", None) or "").lower()
        if "path" not in getattr(context, "__dict__", ()):  # otherwise the caller asks about certain folders
            for package in provided.values():
                if package.is_listed and wanted in ("", package.name) and (not package.exists or package.exists()):
                    yield _Distribution(package)
