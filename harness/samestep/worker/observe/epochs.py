"""Listing the rows of a whole epoch, also those that the run has skipped or has not reached."""

from __future__ import annotations

import itertools
import math
import operator
import time
from collections.abc import Iterable, Sized
from typing import Any

import torch

from samestep.records.recording import Epoch
from samestep.virtual.core import sites
from samestep.worker.observe import rows
from samestep.worker.observe.iterations import MOST_ROWS, Iteration

_SECONDS = 3.0
_SAMPLED_ROWS = 8
_NEXT_EPOCH_ROWS = 64
_CONTENT_SECONDS = 0.5


def list_epochs(iterations: list[Iteration], world_size: int, has_workers: bool) -> Epoch | None:
    """Return the first epoch, with the start of the second if that is meant to have another order."""
    first, *later = iterations
    epoch = _list_epoch(first, with_contents=world_size > 1, has_workers=has_workers)
    second = next((each for each in later if each.is_like(first)), None)
    if epoch and second and _is_meant_to_reshuffle(second.base):
        epoch.next_rows = _first_rows(second, _NEXT_EPOCH_ROWS)
    return epoch


def _list_epoch(iteration: Iteration, *, with_contents: bool, has_workers: bool) -> Epoch | None:
    """Use up the iteration, without training, to see its rows. None where its loader does not show them."""
    loader = iteration.base
    if loader is None:
        return None
    is_stream = isinstance(loader.dataset, torch.utils.data.IterableDataset)
    try:
        listed, is_whole = _stream_rows(iteration, has_workers=has_workers) if is_stream else _sampler_rows(iteration)
        dataset, contents = "", []
        if not is_stream:
            whole, listed = whole_dataset(loader.dataset, listed)
            sampled = _contents(whole, range(0, len(whole), max(len(whole) // _SAMPLED_ROWS, 1)))
            dataset = f"{len(whole)}:{rows.fingerprint(sampled)}"
            contents = _contents(whole, listed, _CONTENT_SECONDS) if with_contents else []
    except Exception:  # the user's dataset and sampler may fail in any way on rows that training never reached
        return None
    sampler = loader.batch_sampler
    dealer = getattr(sampler, "batch_sampler", None) if hasattr(sampler, "num_processes") else None
    batch_size = loader.batch_size or getattr(sampler, "batch_size", None) or _largest_batch(iteration)
    dealt = len(dealer) * batch_size if isinstance(dealer, Sized) else None
    place = sites.site_location(iteration.chain[0]), sites.site_source(iteration.chain[0])
    return Epoch(dataset, listed, is_whole, batch_size, loader.num_workers, dealt, None, contents, *place)


def _is_meant_to_reshuffle(loader: Any) -> bool:
    """True for a sampler like DistributedSampler, which shuffles anew only if the script tells it the epoch."""
    samplers = (loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None))
    return any(hasattr(sampler, "set_epoch") and getattr(sampler, "shuffle", False) is True for sampler in samplers)


def _first_rows(iteration: Iteration, count: int) -> list[int]:
    batches = [*iteration.indices[:count], *itertools.islice(iteration.sampler or (), count)]
    return whole_dataset(iteration.base.dataset, flat(batches)[:count])[1]


def _sampler_rows(iteration: Iteration) -> tuple[list[int], bool]:
    listed, deadline = flat(iteration.indices), time.monotonic() + _SECONDS
    if len(listed) > MOST_ROWS:
        return listed, False
    for batch in iteration.sampler:
        listed += flat([batch])
        if len(listed) > MOST_ROWS or time.monotonic() > deadline:
            return listed, False
    return listed, True


def _stream_rows(iteration: Iteration, *, has_workers: bool) -> tuple[list[int], bool]:
    """A process that is ending no longer `has_workers` to read on with."""
    listed, deadline = list(iteration.fingerprints), time.monotonic() + _SECONDS
    if iteration.base.num_workers and (not has_workers or (iteration.base.persistent_workers and iteration.exhausted)):
        return listed, iteration.exhausted and not iteration.cut
    for collated in iteration.iterator:
        listed += collated.fingerprints
        if len(listed) > MOST_ROWS or time.monotonic() > deadline:
            return listed, False
    return listed, True


def flat(batches: list[Any]) -> list[int]:
    return [operator.index(index) for batch in batches for index in (batch if hasattr(batch, "__iter__") else [batch])]


def _largest_batch(iteration: Iteration) -> int:
    return max((len(batch) for batch in iteration.indices if hasattr(batch, "__len__")), default=1)


def whole_dataset(dataset: Any, indices: list[int]) -> tuple[Any, list[int]]:
    """Ranks may each have drawn another subset of one data set, whose rows can then still be compared."""
    while isinstance(dataset, torch.utils.data.Subset):
        dataset, indices = dataset.dataset, [operator.index(dataset.indices[index]) for index in indices]
    return dataset, indices


def _contents(dataset: Any, indices: Iterable[int], seconds: float = math.inf) -> list[int]:
    """The generators are seeded for each row, so that random augmentation is alike on every rank."""
    state, deadline, contents = rows.random_state(), time.monotonic() + seconds, []
    try:
        for index in itertools.takewhile(lambda _: time.monotonic() < deadline, indices):
            rows.seed_everything(0)
            contents.append(rows.fingerprint(dataset[index]))
        return contents
    finally:
        rows.set_random_state(state)
