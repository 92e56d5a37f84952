"""Refusing a model that would fill the machine's memory, while its parameters are still untouched."""

from __future__ import annotations

import functools
import inspect
import weakref
from types import ModuleType
from typing import Any

from samestep.worker.refusals import Misconfigured


class _Parameters:
    """The memory of the parameters that a process has made and still holds."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit = limit_bytes
        self._storages: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        #: This never counts too little. It is counted afresh whenever it passes the limit.
        self._bytes = 0

    def add(self, storage: Any) -> None:
        if id(storage) not in self._storages:
            self.make_room(storage.nbytes())
            self._storages[id(storage)] = storage
            self._bytes += storage.nbytes()

    def make_room(self, size: int) -> None:
        if self._bytes + size > self._limit:
            self._bytes = sum(storage.nbytes() for storage in list(self._storages.values()))
        if self._bytes + size > self._limit:
            raise Misconfigured(
                f"the parameters of this process would take {(self._bytes + size) / 2**30:.1f} GiB or more, and it may "
                f"use {self._limit / 2**30:.1f} GiB; give the script a smaller model (samestep shrinks only "
                "transformers models, and none under --full-size)"
            )


def watch_parameters(limit_bytes: int, torch: ModuleType) -> None:
    """Count each new parameter. Layers wrap empty memory in one before they fill it, and so do their copies."""
    held = _Parameters(limit_bytes)
    make = torch.nn.Parameter.__new__

    @functools.wraps(make)
    def make_and_count(cls: type, *args: Any, **kwargs: Any) -> Any:
        parameter = make(cls, *args, **kwargs)
        # Subclasses, such as a sharded tensor, wrap memory that was counted before.
        if type(parameter) is torch.nn.Parameter and not parameter.is_meta and parameter.layout == torch.strided:
            held.add(parameter.untyped_storage())
        return parameter

    def explain_failure(layer: Any) -> None:
        """One table can be too large even to reserve, and torch's own error would look like a crash."""
        initialize = layer.__init__
        rows, columns = list(inspect.signature(initialize).parameters)[1:3]

        @functools.wraps(initialize)
        def checked(module: Any, *args: Any, **kwargs: Any) -> None:
            try:
                initialize(module, *args, **kwargs)
            except RuntimeError as error:
                if "allocate memory" in str(error):
                    held.make_room(getattr(module, rows) * getattr(module, columns) * torch.float32.itemsize)
                raise

        layer.__init__ = checked

    torch.nn.Parameter.__new__ = staticmethod(make_and_count)
    explain_failure(torch.nn.Linear)
    explain_failure(torch.nn.Embedding)
