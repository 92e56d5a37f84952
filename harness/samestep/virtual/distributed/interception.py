"""A look at every collective before it runs, whether Python or C++ (DDP's reducer) issues it, on any backend.

All of them are operators of the `c10d` namespace. The kernels here sit on a key that every call passes just before
its backend, so no other operator pays for them.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

_KEY = torch._C.DispatchKey.BackendSelect
_BELOW = torch._C._dispatch_keyset_full_after(_KEY)
_PUBLIC_NAMES = {
    "allreduce": "all_reduce",
    "allreduce_coalesced": "all_reduce_coalesced",
    "allgather": "all_gather",
    "allgather_base": "all_gather_into_tensor",
    "allgather_coalesced": "all_gather_coalesced",
    "allgather_into_tensor_coalesced": "all_gather_into_tensor_coalesced",
    "reduce_scatter_base": "reduce_scatter_tensor",
    "alltoall": "all_to_all",
    "alltoall_base": "all_to_all_single",
    "recv_any_source": "recv",
}


@dataclass(frozen=True)
class CollectiveCall:
    """One call of a collective, as guards, observers and the backend see it before it runs."""

    #: The operator's name, such as `allreduce` or `allgather_base`.
    name: str
    group: Any
    #: The arguments, by their names in the operator's schema and in its order.
    arguments: dict[str, Any]
    #: Whether the operator returns its first argument along with its work.
    returns_outputs: bool
    #: A function that runs the call on the group's own backend.
    proceed: Callable[[], Any]

    @property
    def public_name(self) -> str:
        """The name of the collective in `torch.distributed`."""
        return _PUBLIC_NAMES.get(self.name, self.name)

    @property
    def reduction(self) -> str | None:
        """The name of the reduction, or None if the call has none or an older torch does not reveal it."""
        operation = self.arguments.get("reduce_op")
        if operation is None:
            return None
        return str(dist.ReduceOp.RedOpType(operation.op()).name) if operation._has_method("op") else _asked.reduction


class _Asked(threading.local):
    reduction: str | None = None


_asked = _Asked()

#: These functions see a call first. If one raises an error, the call counts as never made.
guards: list[Callable[[CollectiveCall], None]] = []
#: These functions are told of every call that the guards let through.
observers: list[Callable[[CollectiveCall], None]] = []
#: The function that carries out a call.
backend: Callable[[CollectiveCall], Any] = lambda call: call.proceed()  # noqa: E731

_libraries: list[Any] = []  # registrations end with their library


def _kernel(operator: Any, names: list[str], keys: Any, *args: Any, **kwargs: Any) -> Any:
    arguments = dict(zip(names, args, strict=False), **kwargs)
    call = CollectiveCall(
        operator.__name__.partition(".")[0].strip("_"),
        dist.ProcessGroup.unbox(arguments["process_group"]),
        arguments,
        len(operator._schema.returns) == 2,
        lambda: operator.redispatch(keys & _BELOW, *args, **kwargs),
    )
    with torch._C.DisableTorchFunction():
        for observer in (*guards, *observers):
            observer(call)
        return backend(call)


def _noting_reduction(method: Any) -> Any:
    """Older releases hand an operator its reduction as an opaque object, so it is read on the way in."""

    def note(*args: Any, **kwargs: Any) -> Any:
        given = (getattr(value, "reduceOp", value) for value in (*args, *kwargs.values()))
        operation = next((value for value in given if isinstance(value, dist.ReduceOp)), dist.ReduceOp.SUM)
        _asked.reduction = getattr(operation, "op", operation).name
        try:
            return method(*args, **kwargs)
        finally:
            _asked.reduction = None

    return note


def start() -> None:
    if _libraries:
        return
    for name in dir(dist.ProcessGroup):
        if "reduce" in name and not name.startswith("__"):
            setattr(dist.ProcessGroup, name, _noting_reduction(getattr(dist.ProcessGroup, name)))
    _libraries.append(torch.library.Library("c10d", "IMPL"))
    for qualified in torch._C._dispatch_get_all_op_names():
        if qualified.startswith("c10d::"):
            name = qualified.removeprefix("c10d::")
            operator = getattr(torch.ops.c10d, name).default
            names = [argument.name for argument in operator._schema.arguments]
            if "process_group" in names:
                _libraries[0].impl(name, functools.partial(_kernel, operator, names), _KEY.name, with_keyset=True)
