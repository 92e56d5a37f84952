"""NCCL's sends and receives. They copy raw memory, match in the order of their calls, and ignore tags."""

from __future__ import annotations

import collections
from typing import Any

import torch
import torch.distributed as dist

from samestep.virtual.core import hollow
from samestep.virtual.core.known_devices import CPU
from samestep.virtual.core.labels import Tensor
from samestep.virtual.distributed import works
from samestep.virtual.distributed.interception import CollectiveCall
from samestep.virtual.distributed.works import Work


class _Batch(dist.Work):  # type: ignore[misc]
    """The work that stands for a batch of coalesced sends and receives."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: list[Work] = []

    def wait(self, timeout: Any = None) -> bool:
        while self.messages:
            self.messages.pop().wait()
        return True


_batches: list[_Batch] = []


def start_batch() -> None:
    _batches.append(_Batch())


def end_batch() -> Work:
    return _batches.pop()


def in_memory_order(tensor: Tensor) -> Tensor:
    """Return a view of `tensor` that is contiguous if the tensor has no gaps and no overlaps."""
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


#: For each group, the sends or else the receives that a rank has addressed to itself and not matched yet.
_unmatched: dict[str, collections.deque[tuple[bool, Tensor, Any]]] = collections.defaultdict(collections.deque)


def _to_self(group: str, is_send: bool, data: Tensor, tensors: list[Tensor]) -> Work:
    """gloo has no connection from a rank to itself."""
    waiting = _unmatched[group]
    if not waiting or waiting[0][0] == is_send:
        waiting.append((is_send, data, torch.futures.Future()))
        return works.from_future(waiting[-1][2])
    _, other, future = waiting.popleft()
    (other if is_send else data).copy_(data if is_send else other)
    future.set_result(tensors)
    return works.finished(tensors)


def run(call: CollectiveCall) -> Work:
    tensors, is_send = call.arguments["tensors"], call.name == "send"
    peer = call.arguments["dst" if is_send else "src"]
    if hollow.is_on and tensors[0].is_floating_point() and tensors[0].nbytes >= hollow.LARGE:
        return works.finished(tensors)
    data = in_memory_order(tensors[0]).contiguous().as_strided((tensors[0].numel(),), (1,)).view(torch.uint8)
    if is_send:
        data = data.clone()  # a later operator on the same stream may overwrite the tensor without waiting
    if peer == call.group.rank():
        work = _to_self(call.group.group_name, is_send, data, tensors)
    else:
        gloo = call.group._get_backend(CPU)
        work = works.in_flight((gloo.send if is_send else gloo.recv)([data], peer, 0), [data] if is_send else tensors)
    if _batches:
        _batches[-1].messages.append(work)
    return work
