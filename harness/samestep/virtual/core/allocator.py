"""A model of PyTorch's caching allocator for CUDA, which decides how much memory the live tensors keep reserved."""

from __future__ import annotations

import bisect
import collections
import itertools
import os
import re
from dataclasses import dataclass, field

_MIB = 1 << 20
#: Requests up to the first size share small segments, and those below the second large ones. Others get their own.
_SMALL_REQUEST, _SHARING_REQUEST = _MIB, 10 * _MIB
_SMALL_SEGMENT, _LARGE_SEGMENT = 2 * _MIB, 20 * _MIB
_SMALLEST_SPAN = 512
#: The addresses of each segment begin at a multiple of this, which also leaves an expandable one room to grow.
_SPACING = 1 << 44
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


@dataclass
class _Pool:
    """The segments for small or for large requests on one stream."""

    is_small: bool
    #: The size and the address of each free span, in the order of best fit.
    free: list[tuple[int, int]] = field(default_factory=list)
    #: With expandable segments, the pool's one segment.
    segment: _Segment | None = None


@dataclass(eq=False)
class _Segment:
    pool: _Pool
    address: int
    size: int
    #: The number of live spans in each page that is reserved. A segment that cannot expand is one page.
    page_size: int
    pages: dict[int, int] = field(default_factory=dict)

    def pages_of(self, address: int, size: int) -> range:
        start = address - self.address
        return range(start // self.page_size, (start + size - 1) // self.page_size + 1)


Span = tuple[_Segment, int, int]


class CachingAllocator:
    """It never fails: beyond its `limit` it gives back its cache, as CUDA's does before it fails, and then goes on."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        #: The bytes of all segments, and of those that hold a live tensor and so cannot be given back.
        self.reserved = self.occupied = 0
        self.is_expandable: bool | None = None
        self._pools: dict[tuple[object, bool], _Pool] = {}
        self._segments: dict[int, _Segment] = {}
        self._numbers = itertools.count(1)
        #: The free spans: the size of each by its address, and its address by its end.
        self._sizes: dict[int, int] = {}
        self._starts: dict[int, int] = {}
        #: The collector and other threads may release a span at any moment, so it is only noted here.
        self.released: collections.deque[Span] = collections.deque()

    def configure(self, settings: str) -> None:
        self.is_expandable = bool(re.search(r"expandable_segments\s*:\s*True", settings))

    def take(self, size: int, stream: object) -> Span:
        if self.is_expandable is None:  # torch too reads them at its first allocation
            self.configure(",".join(os.environ.get(name, "") for name in _VARIABLES))
        self.settle()
        is_small = size <= _SMALL_REQUEST
        pool = self._pools.get((stream, is_small)) or self._pools.setdefault((stream, is_small), _Pool(is_small))
        if (position := bisect.bisect_left(pool.free, (size, 0))) == len(pool.free):
            self._grow(pool, size)
            position = bisect.bisect_left(pool.free, (size, 0))
        whole, address = pool.free[position]
        self._remove(pool, address)
        segment = self._segments[address // _SPACING]
        if whole - size >= (_SMALLEST_SPAN if is_small or pool.segment else _SMALL_REQUEST + 1):
            self._add(pool, address + size, whole - size)
            whole = size
        for page in segment.pages_of(address, whole):
            self.reserved += 0 if page in segment.pages else segment.page_size
            self.occupied += 0 if (spans := segment.pages.get(page, 0)) else segment.page_size
            segment.pages[page] = spans + 1
        if self.reserved > max(self.limit, self.occupied):
            self.empty_cache()
        return segment, address, whole

    def settle(self) -> None:
        """Return the released spans to their pools."""
        while self.released:
            segment, address, size = self.released.popleft()
            for page in segment.pages_of(address, size):
                segment.pages[page] -= 1
                self.occupied -= 0 if segment.pages[page] else segment.page_size
            self._add(segment.pool, address, size)

    def empty_cache(self) -> None:
        self.settle()
        for number, segment in list(self._segments.items()):
            segment.pages = {page: spans for page, spans in segment.pages.items() if spans}
            if not segment.pages and segment is not segment.pool.segment:
                self._remove(segment.pool, segment.address)
                del self._segments[number]
        self.reserved = self.occupied

    def _grow(self, pool: _Pool, size: int) -> None:
        usual = _SMALL_SEGMENT if pool.is_small else _LARGE_SEGMENT
        if not pool.segment:
            page = usual if self.is_expandable or size < _SHARING_REQUEST else size + -size % _SMALL_SEGMENT
            number = next(self._numbers)
            segment = self._segments[number] = _Segment(pool, number * _SPACING, 0, page)
            pool.segment = segment if self.is_expandable else None
        else:
            segment = pool.segment
        end = segment.address + segment.size
        lacking = size - (end - self._starts.get(end, end))
        added = lacking + -lacking % segment.page_size
        segment.size += added
        self._add(pool, end, added)

    def _add(self, pool: _Pool, address: int, size: int) -> None:
        """Free a span, and join it to its free neighbours."""
        if address + size in self._sizes:
            size += self._remove(pool, address + size)
        if address in self._starts:
            address = self._starts[address]
            size += self._remove(pool, address)
        bisect.insort(pool.free, (size, address))
        self._sizes[address], self._starts[address + size] = size, address

    def _remove(self, pool: _Pool, address: int) -> int:
        size = self._sizes.pop(address)
        del self._starts[address + size], pool.free[bisect.bisect_left(pool.free, (size, address))]
        return size
