"""Thinning out long rows of tokens. A shrunk model keeps its vocabulary, so each token still costs a row of logits."""

from __future__ import annotations

import collections
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

#: A row may keep this many logits, and always between these numbers of tokens.
_LOGITS, _FEWEST, _MOST = 4_000_000, 64, 512
#: Tokens are kept in runs of this length, so that each has neighbours to predict.
_RUN = 4
_IGNORED = -100
#: A field of such a name may point into the row.
_POINTER = re.compile(r"len|start|end|offset|span|position")


@dataclass(frozen=True)
class Thinning:
    """Keeps evenly spread runs of a row's tokens, and with them its shares of prompt, answer and padding.

    Each row is thinned by its own content alone, so that it is the same in every batch, rank and replay.
    """

    limit: int
    #: A row beyond the model's positions stays whole, since its length is the fault.
    positions: int | None

    @classmethod
    def for_shrunk_models(cls) -> Thinning | None:
        configs = sys.modules.get("samestep.worker.shrink.configs")
        if not configs or (vocabulary := configs.sizes("vocab_size")[0]) == 1:
            return None
        positions = configs.sizes("max_position_embeddings")[0]
        return cls(min(max(_LOGITS // vocabulary, _FEWEST), _MOST), positions if positions > 1 else None)

    def __call__(self, row: Any) -> Any:
        """Return the row itself if it is short, or holds anything that thinning would put out of step."""
        is_record = isinstance(row, Mapping)
        fields = dict(row) if is_record else dict(enumerate(row)) if type(row) is tuple else {0: row}
        lists = {name: numbers for name, value in fields.items() if (numbers := _as_list(value))}
        lengths = {len(each) for each in lists.values() if len(each) > self.limit and type(each[0]) is int}
        if not lengths or max(lengths) > (self.positions or max(lengths)):
            return row
        if not all(name in lists or self._is_harmless(name, value, lengths) for name, value in fields.items()):
            return row
        thinned = dict(fields)
        for length in lengths:
            along = {name: numbers for name, numbers in lists.items() if len(numbers) == length}
            kept = self._kept(length, along)
            thinned |= {name: _taken(fields[name], kept) for name in along}
            thinned |= {name: len(kept) for name, value in fields.items() if _is_length(name, value, length)}
            if positions := along.get("position_ids"):  # they start again at each document of a packed row
                thinned["position_ids"] = _like(fields["position_ids"], _renumbered(positions, kept))
            if sum(documents := lists.get("seq_lengths", ())) == length:
                owners = [number for number, size in enumerate(documents) for _ in range(size)]
                sizes = collections.Counter(owners[index] for index in kept)
                thinned["seq_lengths"] = _like(fields["seq_lengths"], list(sizes.values()))
        return thinned if is_record else tuple(thinned.values()) if type(row) is tuple else thinned[0]

    def _is_harmless(self, name: Any, value: Any, lengths: set[int]) -> bool:
        if type(value) is int:
            may_point = not isinstance(name, str) or _POINTER.search(name)
            return not may_point or value < self.limit // 2 or any(_is_length(name, value, each) for each in lengths)
        is_text = isinstance(value, list) and all(isinstance(item, str | dict) for item in value)
        return value is None or isinstance(value, str | float | bool) or is_text or getattr(value, "shape", 1) == ()

    def _kept(self, length: int, along: dict[Any, list[Any]]) -> list[int]:
        """Rows of different lengths stay different, and a length that is a multiple of 16 stays one."""
        count = self.limit // 32 * 16 + length % 16 + min(length // 4096, 2) * 16
        masks = [numbers for name, numbers in along.items() if re.search("labels|(?<!attention)_masks?$", str(name))]
        learnt = max((at for numbers in masks for at, n in enumerate(numbers) if n not in (0, _IGNORED)), default=0)
        runs = -(-count // _RUN)
        starts = [learnt - _RUN + 1, length - _RUN, *(run * length // runs for run in range(runs))]
        wanted = dict.fromkeys(at for start in starts for at in range(start, start + _RUN) if 0 <= at < length)
        return sorted(list(dict.fromkeys([*wanted, *range(count)]))[:count])


def _is_length(name: Any, value: Any, length: int) -> bool:
    return type(value) is int and value == length and "len" in str(name)


def _as_list(value: Any) -> list[Any] | None:
    """The numbers of a list, an array or a tensor that has one long axis, which is its last."""
    if shape := getattr(value, "shape", None):
        return list(value.reshape(-1).tolist()) if all(size == 1 for size in shape[:-1]) else None
    return value if isinstance(value, list) and value and isinstance(value[0], int | float) else None


def _taken(value: Any, kept: list[int]) -> Any:
    return [value[index] for index in kept] if isinstance(value, list) else value[..., kept]


def _like(value: Any, numbers: list[int]) -> Any:
    if isinstance(value, list):
        return numbers
    made = value[..., [0] * len(numbers)]
    for index, number in enumerate(numbers):
        made[..., index] = number
    return made


def _renumbered(positions: list[int], kept: list[int]) -> list[int]:
    seen: collections.Counter[int] = collections.Counter()
    numbers = []
    for index in kept:
        numbers.append(seen[start := index - positions[index]])
        seen[start] += 1
    return numbers
