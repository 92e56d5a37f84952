"""Saving and loading hollow tensors. A file keeps only their shapes, and loading makes them anew."""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from samestep.virtual.core import hollow, labels, patching
from samestep.virtual.core.known_devices import CPU
from samestep.virtual.core.labels import Tensor

#: The key in a safetensors file's metadata that lists its hollow tensors, and the suffix of an archive's empty records.
_KEY = "samestep_hollow"


def _new(shape: list[int], dtype: Any) -> Tensor:
    with torch._C._DisableTorchDispatch():
        tensor = hollow.make(shape, torch.empty(shape, device="meta").stride(), dtype)
    return labels.place(tensor, CPU, "loaded")


class _Forwarding:
    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class _Archive(_Forwarding):
    """The zip file that `torch.save` writes, or that `torch.load` reads."""

    def write_record(self, name: str, data: Any, size: int) -> None:
        if hasattr(data, "is_hollow"):
            self._real.write_record(f"{name}.{_KEY}", "", 0)
            data, size = "", 0
        self._real.write_record(name, data, size)

    def get_storage_from_record(self, name: str, size: int, kind: Any) -> Any:
        if self._real.has_record(f"{name}.{_KEY}"):
            return _new([size], torch.uint8)
        return self._real.get_storage_from_record(name, size, kind)


class _Slice:
    def __init__(self, file: _TensorFile, key: str) -> None:
        self._file, self._key = file, key

    def get_shape(self) -> list[int]:
        return list(self._file.shapes[self._key])

    def get_dtype(self) -> str:
        return str(self._file.real_slice(self._key).get_dtype())

    def __getitem__(self, index: Any) -> Tensor:
        return self._file.get_tensor(self._key)[index]


class _TensorFile(_Forwarding):
    """An open safetensors file, in which each hollow tensor is stored without any elements."""

    def __init__(self, real: Any) -> None:
        super().__init__(real)
        self.shapes: dict[str, list[int]] = json.loads((real.metadata() or {}).get(_KEY, "{}"))
        self.real_slice = real.get_slice

    def __enter__(self) -> _TensorFile:
        return self

    def __exit__(self, *exception: object) -> None:
        self._real.__exit__(*exception)

    def get_tensor(self, key: str) -> Tensor:
        tensor = self._real.get_tensor(key)
        return _new(self.shapes[key], tensor.dtype).to(tensor.device) if key in self.shapes else tensor

    def get_tensors(self) -> dict[str, Tensor]:
        return {key: self.get_tensor(key) for key in self._real.keys()}  # noqa: SIM118 - it is no dict

    def get_slice(self, key: str) -> Any:
        return _Slice(self, key) if key in self.shapes else self._real.get_slice(key)


def _install_safetensors(module: ModuleType) -> None:
    save, open_file = module.save_file, module.safe_open

    @functools.wraps(save)
    def save_shapes(tensors: dict[str, Tensor], filename: Any, metadata: Any = None, **options: Any) -> None:
        shapes = {key: list(each.shape) for key, each in tensors.items() if hollow.is_hollow(each)}
        stored = tensors | {key: torch.empty(0, dtype=tensors[key].dtype, device="cpu") for key in shapes}
        save(stored, filename, {**(metadata or {}), _KEY: json.dumps(shapes)}, **options)

    def open_with_shapes(*args: Any, **kwargs: Any) -> _TensorFile:
        return _TensorFile(open_file(*args, **kwargs))

    for original, replacement in ((save, save_shapes), (open_file, open_with_shapes)):
        _replace_everywhere(original, replacement)


def _replace_everywhere(original: Any, replacement: Callable[..., Any]) -> None:
    """The libraries of a forked rank have imported these functions already."""
    for module in list(sys.modules.values()):
        namespace = getattr(module, "__dict__", {}) if isinstance(module, ModuleType) else {}
        namespace.update({name: replacement for name, value in namespace.items() if value is original})


def install() -> None:
    real_save, real_load = torch.serialization._save, torch.serialization._load

    def save(value: Any, archive: Any, *args: Any, **kwargs: Any) -> Any:
        return real_save(value, _Archive(archive), *args, **kwargs)

    def load(archive: Any, *args: Any, **kwargs: Any) -> Any:
        # A record without content has no place in a file that is mapped into memory.
        if any(name.endswith(_KEY) for name in archive.get_all_records()):
            archive, kwargs = _Archive(archive), kwargs | {"overall_storage": None}
        return real_load(archive, *args, **kwargs)

    torch.serialization._save, torch.serialization._load = save, load
    patching.after_import("safetensors.torch", _install_safetensors)
