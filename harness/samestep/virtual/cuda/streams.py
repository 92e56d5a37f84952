"""Streams and events. Every operator has finished when it returns, so there is never anything to wait for."""

from __future__ import annotations

import itertools
import threading
import time
from typing import Any

import torch

from samestep.virtual.core import devices, ledger, patching
from samestep.virtual.core.known_devices import CPU, CUDA

_stream_ids = itertools.count(1)
# Dynamo's import insists on these base classes in the releases that have them.
_EventBase: Any = next((base for base in torch.cuda.Event.__mro__ if base.__name__ == "_EventBase"), object)
_StreamBase: Any = next((base for base in torch.cuda.Stream.__mro__ if base.__name__ == "_StreamBase"), object)


class Event(_EventBase):  # type: ignore[misc]
    """A replacement for `torch.cuda.Event`, which is complete as soon as it is recorded."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.device = None
        self._recorded_at: float | None = None

    def record(self, stream: Stream | None = None) -> None:
        self.device = (stream or _current_stream()).device
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end_event: Event) -> float:
        if self._recorded_at is None or end_event._recorded_at is None:
            raise RuntimeError("Both events must be recorded before calculating elapsed time.")
        return (end_event._recorded_at - self._recorded_at) * 1000

    def query(self) -> bool:
        return True

    def wait(self, stream: Stream | None = None) -> None:
        pass

    def synchronize(self) -> None:
        pass


class Stream(_StreamBase):  # type: ignore[misc]
    """A replacement for `torch.cuda.Stream`, which has an identity and a device but queues no work."""

    def __init__(self, device: Any = None, priority: int = 0, **identity: int) -> None:
        on_cpu = device is not None and devices.parse(device).type == "cpu"
        self.device_index = identity.get("device_index", -1 if on_cpu else devices.index_of(device))
        self.device = CPU if on_cpu else CUDA[self.device_index]
        self.device_type = 0 if on_cpu else 1
        self.stream_id = self.cuda_stream = identity.get("stream_id", next(_stream_ids))
        self.priority = priority
        self._contexts: list[Any] = []

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and (self.device, self.stream_id) == (other.device, other.stream_id)

    def __hash__(self) -> int:
        return hash((self.device, self.stream_id))

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device={self.device} cuda_stream={self.cuda_stream:#x}>"

    def __enter__(self) -> Stream:
        self._contexts.append(torch.cuda.stream(None if self.device is CPU else self))
        self._contexts[-1].__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._contexts.pop().__exit__(*error)

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def wait_event(self, event: Event) -> None:
        pass

    def wait_stream(self, stream: Stream) -> None:
        pass

    def synchronize(self) -> None:
        pass


class _Thread(threading.local):
    def __init__(self) -> None:
        self.streams: dict[int, Stream] = {}


_thread = _Thread()
_defaults = [Stream(index, stream_id=0) for index in range(len(CUDA))]


def _default_stream(device: Any = None) -> Stream:
    return _defaults[devices.index_of(device)]


def _current_stream(device: Any = None) -> Stream:
    index = devices.index_of(device)
    return _thread.streams.get(index) or _defaults[index]


def _set_stream(stream: Stream | None) -> None:
    if stream is not None:
        devices.select(stream.device_index)  # as on CUDA, choosing a stream also chooses its device
        _thread.streams[stream.device_index] = stream


def install() -> None:
    functions = {"current_stream": _current_stream, "default_stream": _default_stream, "set_stream": _set_stream}
    patching.replace(torch.cuda, {"Stream": Stream, "Event": Event, **functions})
    torch.Stream, torch.Event = Stream, Event
    ledger.stream_of = lambda index: (_thread.streams.get(index) or _defaults[index]).stream_id
    if hasattr(torch, "accelerator"):
        patching.replace(torch.accelerator, functions)
