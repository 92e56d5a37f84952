"""One iteration over a data loader, and what is known of it."""

from __future__ import annotations

import collections
import dis
import inspect
import itertools
from collections.abc import Iterator, Sized
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch

from samestep.records.replay import Feed
from samestep.virtual.core import sites

#: An epoch with more rows is not listed to its end.
MOST_ROWS = 200_000


class Delivery(NamedTuple):
    """One batch that the loop took, as a later run needs it."""

    batch: bytes | None
    #: The rows of each batch that went into it. accelerate may fetch those of all ranks on the first.
    rows: list[bytes | None]
    random_state: dict[str, Any]


class Cut(NamedTuple):
    """After `at` batches, that many are `skipped`. With None, the iteration ends there."""

    at: int
    skipped: int | None


@dataclass(eq=False)
class Iteration:
    """One iteration over a loader, from its first batch to its last."""

    loader: Any
    ordinal: int
    #: The lines that began it, the innermost first.
    chain: list[sites.Site]
    #: The number of torch's batches in each one that the loop takes.
    batches_per_delivery: int = 1
    feed: Feed | None = None
    cut: Cut | None = None
    #: In a replay of an evaluation, the indices that take the place of the sampler's.
    script: Iterator[list[int]] | None = None
    #: The number of batches that the loop expects. It may never ask for the one after them.
    length: int | None = None
    #: torch's own loader and iterator, which accelerate's wrap, and the iterator over its sampler.
    base: Any = None
    iterator: Any = None
    sampler: Any = None
    #: The number of batches that the sampler has given, and their indices, also those that were skipped.
    position: int = 0
    indices: list[Any] = field(default_factory=list)
    listed_rows: int = 0
    fetched: collections.deque[bytes | None] = field(default_factory=collections.deque)
    fingerprints: list[int] = field(default_factory=list)
    deliveries: list[Delivery | None] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    stored_bytes: int = 0
    #: A fingerprint of each stored batch, and of the first in any case.
    contents: list[int] = field(default_factory=list)
    is_trained_on: bool = False
    #: A `for` statement takes the batches, so an early end does no harm.
    is_in_for_loop: bool = False
    exhausted: bool = False
    #: In a run at full size, each of its batches has been given the longest rows.
    has_longest_rows: bool = False

    def is_like(self, other: Iteration) -> bool:
        """Whether both are epochs of one loop, which may make its loader anew for each."""
        return self.loader is other.loader or self.chain == other.chain

    def skip_if_due(self) -> None:
        if self.cut and self.cut.skipped and self.position == self.cut.at:
            for indices in itertools.islice(self.sampler, self.cut.skipped):
                self.note(indices)

    def note(self, indices: Any) -> None:
        self.position += 1
        if self.listed_rows <= MOST_ROWS:
            self.indices.append(indices)
            self.listed_rows += len(indices) if hasattr(indices, "__len__") else 1


def is_indexed(loader: Any) -> bool:
    """Whether a loader draws its rows by index, and knows how many."""
    if not isinstance(loader, torch.utils.data.DataLoader) or not isinstance(loader.dataset, Sized):
        return False
    try:
        return not isinstance(loader.dataset, torch.utils.data.IterableDataset) and len(loader._index_sampler) > 0
    except (TypeError, NotImplementedError):
        return False


def is_for_loop(frame: FrameType | None) -> bool:
    """Whether the frame, or the one that draws from it through generators, is at the head of a `for` statement."""
    while frame and (
        frame.f_code.co_flags & inspect.CO_GENERATOR or frame.f_code.co_filename.startswith(sites.SAMESTEP)
    ):
        frame = frame.f_back
    return frame is not None and dis.opname[frame.f_code.co_code[frame.f_lasti]] == "FOR_ITER"


def innermost_sampler(loader: Any) -> Any:
    """Libraries rebuild a loader around the same sampler. A list of batches cannot be a weak key, so it has none."""
    sampler = loader._index_sampler
    while getattr(sampler, "batch_sampler", None) is not None:
        sampler = sampler.batch_sampler
    return loader if isinstance(sampler, list | tuple | range) else sampler
