"""The memory of each GPU. Every storage is booked when it gets its device, and released when it dies."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import ClassVar

import torch

from samestep.virtual.core.allocator import CachingAllocator, Span
from samestep.virtual.core.known_devices import CUDA, Device
from samestep.virtual.core.sites import Site

DEFAULT_CAPACITY = 80 << 30
_BLOCK = 512  # CUDA's allocator rounds every size up to a multiple of this
_LARGEST_SMALL_BLOCK = 1 << 20
#: torch's name for the error, and those of the functions by which accelerate and Lightning recognise it.
_AWAITING = frozenset({"OutOfMemoryError", "should_reduce_batch_size", "is_oom_error"})


class Tally:
    """The bytes and the number of some blocks: those that are live, the most that were, and all that ever were."""

    __slots__ = ("blocks", "bytes", "peak_blocks", "peak_bytes", "total_blocks", "total_bytes")

    def __init__(self) -> None:
        self.bytes = self.peak_bytes = self.total_bytes = 0
        self.blocks = self.peak_blocks = self.total_blocks = 0


class Booking:
    """A note of one block that outlives it: its size, the line that made it, and what it was used for."""

    __slots__ = ("kind", "site", "size")
    #: Once this is a list, each booking is appended to it twice: when its block is taken, and when that is released.
    history: ClassVar[list[Booking | str] | None] = None

    def __init__(self, size: int, site: Site | None, kind: str) -> None:
        self.size, self.site, self.kind = size, site, kind


class Block:
    """The memory of one storage. The storage holds the only reference, so both die together."""

    __slots__ = ("booking", "size", "tallies")
    booking: Booking | None
    size: int
    tallies: tuple[Tally, Tally]

    def __del__(self) -> None:
        for tally in self.tallies:
            tally.bytes -= self.size
            tally.blocks -= 1
        if self.booking is not None and self.booking.history is not None:
            self.booking.history.append(self.booking)


class _CachedBlock(Block):
    __slots__ = ("allocator", "span")
    allocator: CachingAllocator
    span: Span

    def __del__(self) -> None:
        self.allocator.released.append(self.span)
        super().__del__()


class Account:
    """The memory that this process uses on one GPU."""

    def __init__(self, index: int) -> None:
        self.index = index
        #: Only a run at full size has one. Without it, reserved memory is allocated memory.
        self.allocator: CachingAllocator | None = None
        #: With an allocator, this is told of each block once it is taken.
        self.on_allocation: Callable[[Account, Site | None], None] = lambda *_: None
        self.peak_reserved = 0
        #: The tallies by the names that `torch.cuda.memory_stats` gives them.
        self.pools = {"all": Tally(), "small_pool": Tally(), "large_pool": Tally()}
        self.all, small, large = self.pools.values()
        self._small, self._large = (self.all, small), (self.all, large)
        self._earlier_peak = 0
        self.start(DEFAULT_CAPACITY)

    def start(self, capacity: int) -> None:
        """Forget the history and the memory fraction, as a new process would."""
        self.capacity = self.limit = capacity
        self.reset_totals()
        self.reset_peaks()
        self._earlier_peak = 0

    @property
    def highest_peak(self) -> int:
        """The most bytes that were ever live, however often the program has reset its peaks."""
        return max(self._earlier_peak, self.all.peak_bytes)

    @property
    def reserved(self) -> int:
        return self.allocator.reserved if self.allocator else self.all.bytes

    def empty_cache(self) -> None:
        with _lock:
            if self.allocator:
                self.allocator.empty_cache()

    def reset_peaks(self) -> None:
        self._earlier_peak, self.peak_reserved = self.highest_peak, self.reserved
        for tally in self.pools.values():
            tally.peak_bytes, tally.peak_blocks = tally.bytes, tally.blocks

    def reset_totals(self) -> None:
        self.failures = 0
        for tally in self.pools.values():
            tally.total_bytes = tally.total_blocks = 0
        #: What was live at the reset. Its release counts as freed, although its allocation no longer counts.
        self.carried_over = {name: (tally.bytes, tally.blocks) for name, tally in self.pools.items()}

    def allocate(self, size: int, site: Site | None = None, kind: str = "") -> Block | None:
        """Book `size` bytes until the returned block dies. This is on the hot path."""
        if not size:
            return None
        size += -size % _BLOCK
        if self.all.bytes + size > self.limit:
            self.require(size)
        block = self._cached_block(self.allocator, size) if self.allocator else Block()
        block.size, block.booking = size, None
        if Booking.history is not None and self is not host:
            block.booking = Booking(size, site, kind)
            Booking.history.append(block.booking)
        block.tallies = tallies = self._small if size <= _LARGEST_SMALL_BLOCK else self._large
        for tally in tallies:
            tally.total_bytes += size
            tally.total_blocks += 1
            tally.bytes += size
            tally.blocks += 1
            if tally.bytes > tally.peak_bytes:
                tally.peak_bytes = tally.bytes
            if tally.blocks > tally.peak_blocks:
                tally.peak_blocks = tally.blocks
        if self.allocator:
            self.on_allocation(self, site)
        return block

    def _cached_block(self, allocator: CachingAllocator, size: int) -> Block:
        block = _CachedBlock()
        with _lock:
            block.allocator, block.span = allocator, allocator.take(size, stream_of(self.index))
        self.peak_reserved = max(self.peak_reserved, allocator.reserved)
        return block

    def require(self, size: int) -> None:
        """Raise CUDA's error unless `size` more bytes fit. Libraries recognise it by its type and its first words.

        A run at full size goes on instead, to show how much it needs, unless the program is ready for the error.
        """
        used = self.all.bytes
        if size and used + size > self.limit and (not self.allocator or is_error_awaited()):
            self.failures += 1
            allowed = f"{_readable(self.limit)} allowed; " if self.limit < self.capacity else ""
            raise torch.cuda.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {_readable(size)}. GPU {self.index} has a total capacity of "
                f"{_readable(self.capacity)} of which {_readable(self.free)} is free. {allowed}"
                f"Of the allocated memory {_readable(used)} is allocated by PyTorch."
            )

    @property
    def free(self) -> int:
        return max(self.capacity - self.reserved, 0)


def _readable(size: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size > 1 << shift:
            return f"{size / (1 << shift):.2f} {unit}"
    return f"{size} bytes"


def is_size_of(block: Block | None, size: int) -> bool:
    """Return whether `block` is what a storage of `size` bytes takes."""
    return (block.size if block else 0) == size + -size % _BLOCK


def is_error_awaited() -> bool:
    """Whether a running function looks for CUDA's error, as one does that searches for the largest batch."""
    frame: FrameType | None = sys._getframe(2)
    while frame and not _AWAITING.intersection(frame.f_code.co_names):
        frame = frame.f_back
    return frame is not None


accounts: dict[Device, Account] = {device: Account(device.index) for device in CUDA}
#: In a run at full size, the large tensors in the host's memory.
host: Account | None = None
#: Returns what tells a GPU's current stream from its others, each of which has its own cache.
stream_of: Callable[[int], object] = lambda _: None  # noqa: E731 - the streams replace it
_lock = threading.RLock()


def reset(capacity: int | None = None) -> None:
    """Start every account afresh, with a new capacity if one is given."""
    if capacity is not None and (type(capacity) is not int or capacity <= 0):
        raise ValueError(f"the memory of a virtual GPU must be a positive number of bytes, not {capacity!r}")
    for account in accounts.values():
        account.start(capacity or account.capacity)
