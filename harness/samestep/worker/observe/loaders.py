"""Watching the data loaders of a process: recording the batches that its loop takes, or giving it recorded ones."""

from __future__ import annotations

import itertools
import math
import pickle
import sys
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch.utils.data import dataloader

from samestep.records import changes
from samestep.records.recording import LoaderPass
from samestep.records.replay import Feed, Replay, batch_name
from samestep.virtual.core import patching, sites
from samestep.worker.hooks import around
from samestep.worker.observe import rows
from samestep.worker.observe.iterations import Delivery, Iteration, is_for_loop, is_indexed
from samestep.worker.refusals import Unsupported, own_work

#: An iteration that nothing has been trained on yet keeps no more than this. It is probably an evaluation.
_UNTRAINED_BYTES = 256 << 20


class _Proxy:
    """An iterator that takes its items from a function, and otherwise passes for the one that it replaces."""

    def __init__(self, iterator: Any, take: Callable[[], Any]) -> None:
        self._iterator = iterator
        self._take = take

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return self._take()

    def __len__(self) -> int:
        return len(self._iterator)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)


class Loaders:
    """Follows every iteration over a data loader in one process, and works out which of them feed training.

    An iteration does if a backward pass follows a forward pass that follows one of its batches.
    """

    def __init__(self, replay: Replay | None, rank: Callable[[], int], on_batch: Callable[[], int]) -> None:
        """`on_batch` is called for each batch that the loop takes, and returns the step in progress."""
        self.trained_on: list[Iteration] = []
        self.lengths: dict[str, int] = {}
        #: A rehearsal is told of each iteration's start and end, and says how many batches a loader leaves out.
        self.on_start: Callable[[Iteration], object] = lambda _: None
        self.on_exhausted: Callable[[Iteration], object] = lambda _: None
        self.left_out: Callable[[Any], int] = lambda _: 0
        #: Returns what thins out long rows, if anything does. The rehearsal is told when it has.
        self.thinning: Callable[[], Callable[[Any], Any] | None] = lambda: None
        self.on_thinned: Callable[[], object] = lambda: None
        #: A run at full size chooses other rows for some batches.
        self.reorder: Callable[[Iteration, Any], Any] = lambda _, indices: indices
        self._starting: Iteration | None = None
        self._replay = replay
        self._rank = rank
        self._on_batch = on_batch
        self._is_replacing = False
        self._ordinals = itertools.count()
        self._fetching: Iteration | None = None
        #: The storages of the batches that the loop took, and whether further ones are stored for replays.
        self.delivered: weakref.WeakSet[Any] = weakref.WeakSet()
        self.is_storing = replay is None
        #: By dataset, the iterations that gave a batch since the last forward pass, and before that pass.
        self._fresh: dict[int, Iteration] = {}
        self._current: dict[int, Iteration] = {}

    def install(self) -> None:
        around(dataloader.DataLoader, "__iter__", self._iterate_base)
        around(dataloader.DataLoader, "__len__", self._length)
        around(dataloader._BaseDataLoaderIter, "_next_index", self._next_index)
        patching.after_import("accelerate.data_loader", self._install_accelerate)
        patching.after_import(
            "torchdata.stateful_dataloader", lambda m: around(m.StatefulDataLoader, "__iter__", self._iterate_base)
        )

    @property
    def is_fetching(self) -> bool:
        return self._fetching is not None or self._is_replacing

    @property
    def feeds_the_loop(self) -> bool:
        return bool(self.trained_on or self._fresh or self._current)

    @property
    def untrained(self) -> Iteration | None:
        """The iteration whose batch the forward pass in progress follows, unless its loop is one that trains."""
        return next((each for each in self._current.values() if self.trained_on and not self.trains_like(each)), None)

    def trains_like(self, iteration: Iteration) -> bool:
        """Whether the iteration is an epoch of one of the first loops that were trained on."""
        return any(map(iteration.is_like, self.trained_on[:8]))

    def note_forward(self) -> None:
        if self._fresh and not self._fetching:
            self._current, self._fresh = self._fresh, {}

    def note_backward(self) -> None:
        self.note_forward()
        for iteration in self._current.values():
            if not iteration.is_trained_on:
                iteration.is_trained_on = True
                self.trained_on.append(iteration)

    def begun_before(self, step: int) -> list[Iteration]:
        """The iteration that is being trained on, if it had given a batch by the end of that step."""
        return [each for each in self.trained_on[-1:] if each.steps[0] <= step]

    def batches_in(self, step: int) -> int:
        return sum(iteration.steps.count(step) for iteration in self.trained_on)

    def passes(self) -> list[LoaderPass]:
        return [
            LoaderPass(each.ordinal, each.steps[:stored], each.exhausted and stored == len(each.steps), _repeats(each))
            for each in self.trained_on
            if (stored := len(each.steps) if self._replay else len(each.deliveries))
        ]

    def save(self, folder: Path) -> None:
        for iteration in self.trained_on:
            for index, delivery in enumerate(iteration.deliveries):
                (folder / batch_name(self._rank(), iteration.ordinal, index)).write_bytes(pickle.dumps(delivery))

    def _install_accelerate(self, module: ModuleType) -> None:
        """Its loaders fetch ahead of the loop, so a batch counts as taken only when they hand it over."""

        def iterate(original: Callable[..., Any], loader: Any) -> Any:
            iteration = self._begin(loader)
            if isinstance(loader, module.DataLoaderDispatcher) and not loader.split_batches:
                iteration.batches_per_delivery = loader.state.num_processes
            return self._delivering(iteration, original(loader))

        for kind in (module.DataLoaderShard, module.DataLoaderDispatcher):
            around(kind, "__iter__", iterate)
            around(kind, "__len__", self._length)

    def _begin(self, loader: Any) -> Iteration:
        iteration = Iteration(loader, next(self._ordinals), sites.call_chain(3))
        if self._replay and (feeds := self._replay.feeds):
            own = feeds[self._rank()]
            iteration.feed = next((feed for feed in own if feed.ordinal == iteration.ordinal), None)
        return iteration

    def _iterate_base(self, original: Callable[..., Any], loader: Any) -> Any:
        outer = self._fetching
        if torch.utils.data.get_worker_info() or (outer and outer.base is not None):
            return original(loader)  # a loader inside a dataset
        iteration = outer or self._begin(loader)
        collate, loader.collate_fn = loader.collate_fn, rows.RecordingCollator(loader, self.thinning())
        try:
            iteration.base, self._starting = loader, iteration  # workers are given their first indices at once
            self.on_start(iteration)
            if is_indexed(loader):
                batches = len(loader._index_sampler) - self.left_out(loader)
                iteration.length = math.ceil(batches / iteration.batches_per_delivery)
            iteration.iterator = original(loader)
            vars(iteration.iterator)["samestep_iteration"] = iteration
        finally:
            loader.collate_fn, self._starting = collate, None
        count = itertools.count()

        def fetch() -> Any:
            if iteration.cut == (next(count), None):
                raise StopIteration
            collated = next(iteration.iterator)
            if not isinstance(collated, rows.Collated):  # the iterator was made before, with the script's collator
                collated = rows.Collated(collated, None, [])
            if collated.was_thinned:
                changes.note("Long rows of tokens were thinned out evenly, to at most a few hundred tokens.")
                self.on_thinned()
            iteration.fetched.append(collated.rows)
            iteration.fingerprints += collated.fingerprints
            return collated.batch

        iterator = _Proxy(iteration.iterator, fetch)
        return iterator if outer else self._delivering(iteration, iterator)

    def _delivering(self, iteration: Iteration, iterator: Any) -> Any:
        def deliver() -> Any:
            feed, index = iteration.feed, len(iteration.steps)
            iteration.is_in_for_loop |= not index and is_for_loop(sys._getframe())
            if feed and feed.exhausted and index == len(feed.batches):
                _end_early(iteration.loader)
                raise StopIteration
            outer, self._fetching = self._fetching, iteration
            try:
                batch = next(iterator, None) if feed else next(iterator)
            except StopIteration:
                iteration.exhausted = True
                self.on_exhausted(iteration)
                raise
            finally:
                self._fetching = outer
            fetched = [
                iteration.fetched.popleft() for _ in range(min(iteration.batches_per_delivery, len(iteration.fetched)))
            ]
            iteration.exhausted = bool(vars(iteration.loader).get("end_of_dataloader"))
            if iteration.exhausted or len(iteration.steps) + 1 == iteration.length:
                self.on_exhausted(iteration)
            if feed:
                with mock.patch.object(self, "_is_replacing", True):
                    batch = self._recorded_batch(iteration, feed, index)
            elif self.is_storing:
                _store(iteration, batch, fetched)
            with own_work("record a batch"):
                if self.is_storing or not iteration.contents:
                    iteration.contents.append(rows.fingerprint(batch))
                self.delivered.update(tensor.untyped_storage() for tensor in rows.tensors_in(batch))
            iteration.steps.append(self._on_batch())
            self._fresh[id(iteration.loader.dataset)] = iteration
            return batch

        return _Proxy(iterator, deliver)

    def _next_index(self, original: Callable[..., Any], iterator: Any) -> Any:
        if not (iteration := self._starting or vars(iterator).get("samestep_iteration")):
            return original(iterator)
        if iteration.script:
            return next(iteration.script)
        iteration.sampler = iterator._sampler_iter
        iteration.skip_if_due()
        iteration.note(indices := original(iterator))
        return self.reorder(iteration, indices)

    def _recorded_batch(self, iteration: Iteration, feed: Feed, index: int) -> Any:
        assert self._replay
        names = feed.batches[min(index, len(feed.batches) - 1)]  # a loop may fetch further ahead than it trains
        with own_work("replay a batch"):
            stored: list[Delivery | None] = [pickle.loads(Path(self._replay.source, n).read_bytes()) for n in names]
            deliveries = [delivery for delivery in stored if delivery]
            needed = [group for each in deliveries for group in (each.rows if self._replay.collates else [each.batch])]
            if len(deliveries) < len(stored) or None in needed or not needed:
                raise Unsupported("the loader's rows could not be stored; make them tensors, arrays or plain values")
            groups = [rows.unpack(group) for group in needed if group]
        if "end_of_dataloader" in vars(iteration.loader):  # accelerate ends an accumulation there
            iteration.loader.end_of_dataloader = feed.exhausted and index + 1 == len(feed.batches)
        if not self._replay.collates:
            rows.set_random_state(deliveries[0].random_state)
            dealing = self._replay.dealing
            return (
                rows.piece_of(groups[0], index, len(dealing.turns)) if dealing and dealing.is_scattered else groups[0]
            )
        batch = rows.collate_together(groups, iteration.loader if iteration.base is None else iteration.base)
        if iteration.base is iteration.loader:
            return batch
        from accelerate.utils import send_to_device

        state = vars(iteration.loader)
        device = state["state"].device if "state" in state else state.get("device")
        return send_to_device(batch, device) if device else batch

    def _length(self, original: Callable[..., int], loader: Any) -> int:
        """A replay has the recording's lengths, since schedules and the ends of epochs are computed from them."""
        is_torchs = type(loader).__module__.startswith("torch") or not hasattr(loader, "gradient_state")
        length = original(loader) - (self.left_out(loader) if is_torchs else 0)
        size = len(loader.dataset) if hasattr(loader.dataset, "__len__") else None
        is_split = hasattr(loader.batch_sampler, "num_processes")  # the same loader has another length once prepared
        if is_split and type(loader).__module__.startswith("torch"):
            return length
        key = f"{type(loader).__name__} of {size}"
        self.lengths[key] = length
        return self._replay.lengths.get(key, length) if self._replay else length


def _repeats(iteration: Iteration) -> list[int]:
    return [index for index, pair in enumerate(itertools.pairwise(iteration.contents), 1) if pair[0] == pair[1]]


@own_work("record a batch")
def _store(iteration: Iteration, batch: Any, fetched: list[bytes | None]) -> None:
    delivery = None
    if iteration.stored_bytes < (math.inf if iteration.is_trained_on else _UNTRAINED_BYTES):
        delivery = Delivery(rows.pack(batch), fetched, rows.random_state())
        iteration.stored_bytes += len(pickle.dumps(delivery))
    iteration.deliveries.append(delivery)


def _end_early(loader: Any) -> None:
    """Do what accelerate's loaders do after their last batch."""
    if "end_of_dataloader" in vars(loader) and loader in loader.gradient_state.dataloader_references:
        loader.iteration += 1
        loader.end()
