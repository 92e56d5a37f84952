"""Listing the rows of a whole epoch after only its first steps have been trained."""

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
from samestep.worker.command import rows
from samestep.worker.command.loaders import Iteration

_MOST_ROWS = 200_000
_SECONDS = 3.0
_SAMPLED_ROWS = 8
_CONTENT_SECONDS = 0.5


def list_epoch(iteration: Iteration, *, with_contents: bool = False) -> Epoch | None:
    """Use up the iteration, without training, to see its rows. None where its loader does not show them."""
    loader = iteration.base
    if loader is None:
        return None
    is_stream = isinstance(loader.dataset, torch.utils.data.IterableDataset)
    try:
        listed, is_whole = _stream_rows(iteration) if is_stream else _sampler_rows(iteration.iterator)
        dataset, contents = "", []
        if not is_stream:
            whole, listed = _whole_dataset(loader.dataset, listed)
            sampled = _contents(whole, range(0, len(whole), max(len(whole) // _SAMPLED_ROWS, 1)))
            dataset = f"{len(whole)}:{rows.fingerprint(sampled)}"
            contents = _contents(whole, listed, _CONTENT_SECONDS) if with_contents else []
    except Exception:  # the user's dataset and sampler may fail in any way on rows that training never reached
        return None
    sampler = loader.batch_sampler
    dealer = getattr(sampler, "batch_sampler", None) if hasattr(sampler, "num_processes") else None
    batch_size = loader.batch_size or getattr(sampler, "batch_size", None) or _largest_batch(iteration.iterator)
    dealt = len(dealer) * batch_size if isinstance(dealer, Sized) else None
    place = sites.site_location(iteration.site), sites.site_source(iteration.site)
    return Epoch(dataset, listed, is_whole, batch_size, loader.num_workers, dealt, None, contents, *place)


def is_meant_to_reshuffle(loader: Any) -> bool:
    """True for a sampler like DistributedSampler, which shuffles anew only if the script tells it the epoch."""
    samplers = (loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None))
    return any(hasattr(sampler, "set_epoch") and getattr(sampler, "shuffle", False) is True for sampler in samplers)


def first_rows(loader: Any, count: int) -> list[int]:
    return _whole_dataset(loader.dataset, _flat(list(itertools.islice(loader._index_sampler, count)))[:count])[1]


def _sampler_rows(iterator: Any) -> tuple[list[int], bool]:
    rest, batches = next(iter(iterator.samestep_indices.values()))
    listed, deadline = _flat(batches), time.monotonic() + _SECONDS
    for batch in rest:
        listed += _flat([batch])
        if len(listed) > _MOST_ROWS or time.monotonic() > deadline:
            return listed, False
    return listed, True


def _stream_rows(iteration: Iteration) -> tuple[list[int], bool]:
    listed, deadline = list(iteration.fingerprints), time.monotonic() + _SECONDS
    for collated in iteration.iterator:
        listed += collated.fingerprints
        if len(listed) > _MOST_ROWS or time.monotonic() > deadline:
            return listed, False
    return listed, True


def _flat(batches: list[Any]) -> list[int]:
    return [operator.index(index) for batch in batches for index in (batch if hasattr(batch, "__iter__") else [batch])]


def _largest_batch(iterator: Any) -> int:
    batches = (batch for _, noted in vars(iterator).get("samestep_indices", {}).values() for batch in noted)
    return max((len(batch) for batch in batches if hasattr(batch, "__len__")), default=1)


def _whole_dataset(dataset: Any, indices: list[int]) -> tuple[Any, list[int]]:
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
