"""Finding the longest rows of a data set. A job runs out of memory at its longest batch, which may come late."""

from __future__ import annotations

import importlib
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch

from samestep.virtual.core import hollow
from samestep.worker.observe import rows
from samestep.worker.observe.iterations import Iteration, innermost_sampler, is_indexed

#: A data set that is no Arrow table is read row by row, for at most this long.
_SECONDS = 5.0
_ALL_ALIKE = 32


class LongestBatches:
    """Gives the longest rows to each batch of an evaluation, and to every second one of the training.

    The others stay as they are, since changing sizes fragment memory.
    """

    def __init__(self, is_evaluation: Callable[[Iteration], bool]) -> None:
        self._is_evaluation = is_evaluation
        self._longest: dict[int, tuple[Any, list[int]]] = {}

    def __call__(self, iteration: Iteration, indices: Any) -> Any:
        loader = iteration.base
        # A sampler of another kind may fill its batches up to a number of tokens.
        if not is_indexed(loader) or type(innermost_sampler(loader)) is not torch.utils.data.BatchSampler:
            hollow.assume("The first batches were taken to be as long as any, since their loader makes its own.")
            return indices
        iteration.has_longest_rows = self._is_evaluation(iteration)
        if iteration.position % 2 and not iteration.has_longest_rows:
            return indices
        if id(loader.dataset) not in self._longest:
            self._longest[id(loader.dataset)] = loader.dataset, longest_first(loader.dataset)
        # A sampler that repeats a row, as GRPO's does, goes on doing so.
        others = dict(zip(dict.fromkeys(indices), self._longest[id(loader.dataset)][1], strict=False))
        return [others.get(index, index) for index in indices]


def longest_first(dataset: Any) -> list[int]:
    """Return the indices of the rows that were looked at, the longest first."""
    if (
        "datasets.arrow_dataset" in {kind.__module__ for kind in type(dataset).__mro__}
        and dataset.format["type"] != "custom"
    ):
        table, order = dataset.data.table, dataset._indices
        columns = [table[name] for name in dataset.format["columns"] or table.column_names]
        tokens = [column for column in columns if _holds_numbers(column.type)]
        lengths = [numpy.concatenate([*map(_lengths, each.chunks), []]) for each in tokens or columns]
        sizes = sum(lengths, numpy.zeros(len(table)))
        sizes = sizes if order is None else sizes[order.column(0).to_numpy()]
        return list(numpy.argsort(-sizes, kind="stable").tolist())
    found, state, deadline = dict[int, int](), rows.random_state(), time.monotonic() + _SECONDS
    for index in numpy.random.default_rng(0).permutation(len(dataset)).tolist():
        found[index] = _size(dataset[index])
        is_alike = len(found) == _ALL_ALIKE and len({*found.values()}) == 1
        if is_alike or time.monotonic() > deadline:
            hollow.assume(f"The longest batch was made from a sample of the {len(dataset):,} rows.")
            break
    rows.set_random_state(state)
    return sorted(found, key=lambda index: -found[index])


def _holds_numbers(kind: Any) -> bool:
    types = sys.modules["pyarrow"].types
    return hasattr(kind, "value_type") and bool(types.is_integer(kind.value_type) or _holds_numbers(kind.value_type))


def _lengths(array: Any) -> Any:
    """The number of characters or of numbers in each entry of an Arrow array."""
    compute, types, kind = importlib.import_module("pyarrow.compute"), sys.modules["pyarrow"].types, array.type
    if types.is_string(kind) or types.is_large_string(kind):
        return compute.binary_length(array).fill_null(0).to_numpy()
    if types.is_struct(kind):
        return sum(map(_lengths, array.flatten()), numpy.zeros(len(array)))
    if not (types.is_list(kind) or types.is_large_list(kind)):
        return numpy.ones(len(array))
    counts = compute.list_value_length(array).fill_null(0).to_numpy()
    if types.is_primitive(kind.value_type):
        return counts
    sums, ends = numpy.concatenate([[0], numpy.cumsum(_lengths(array.flatten()))]), numpy.cumsum(counts)
    return sums[ends] - sums[ends - counts]


def _size(value: Any) -> int:
    if isinstance(value, Mapping):
        return sum(map(_size, value.values()))
    if isinstance(value, list | tuple):
        return len(value) if value and type(value) is list and type(value[0]) is int else sum(map(_size, value))
    return len(value) if isinstance(value, str) else int(numpy.prod(getattr(value, "shape", ())))
