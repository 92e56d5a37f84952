"""The `Work` objects that the NCCL stand-in returns. As NCCL's do, they have a future and can be waited for twice."""

from __future__ import annotations

import weakref
from typing import Any

import torch
import torch.distributed as dist

from samestep.virtual.core.labels import Tensor

Work = Any

#: gloo's works for the messages that nobody has waited for, with their tensors. A message is lost if its work dies.
_in_flight: dict[Work, list[Tensor]] = {}
_futures: weakref.WeakKeyDictionary[Work, Any] = weakref.WeakKeyDictionary()


def finished(outputs: list[Tensor]) -> Work:
    """Return a work whose future holds `outputs`."""
    # DDP's hooks in C++ need a future that is typed as a list of tensors, and only `fork` makes one from Python.
    return from_future(torch._C.fork(lambda: outputs))


def from_future(future: Any) -> Work:
    return torch._C._distributed_c10d._create_work_from_future(future)


def in_flight(work: Work, tensors: list[Tensor]) -> Work:
    """Keep gloo's work for a message alive until somebody waits for it."""
    _in_flight[work] = tensors
    _futures[work] = torch.futures.Future()
    return work


def install() -> None:
    """Complete the works of messages, and those that wrap a future, which C++ leaves with little but `wait`."""
    own = {name: getattr(dist.Work, name) for name in ("wait", "get_future", "is_completed", "result")}

    def done_future(work: Work) -> Any:
        try:
            future = work.get_future()
        except RuntimeError:
            return None
        return future if future.done() else None

    def wait(self: Work, *args: Any, **kwargs: Any) -> bool:
        future = _futures.get(self)
        if future is None:
            return bool(
                own["wait"](self) if (args or kwargs) and done_future(self) else own["wait"](self, *args, **kwargs)
            )
        if self in _in_flight:  # a second wait would make gloo wait for a second message
            own["wait"](self, *args, **kwargs)
            future.set_result(_in_flight.pop(self))
        return True

    def get_future(self: Work) -> Any:
        # gloo cannot tell whether a message has arrived, except by waiting for it.
        return _futures[self] if self in _futures and wait(self) else own["get_future"](self)

    def is_completed(self: Work) -> bool:
        return bool(own["is_completed"](self)) or done_future(self) is not None

    def result(self: Work) -> Any:
        try:
            return own["result"](self)
        except RuntimeError:
            if done_future(self) is None:
                raise
        return self.get_future().value()

    for method in (wait, get_future, is_completed, result):
        setattr(dist.Work, method.__name__, method)
