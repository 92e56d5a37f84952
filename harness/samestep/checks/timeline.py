"""Reading what the processes of a rehearsal did."""

from __future__ import annotations

import functools
import typing
from dataclasses import dataclass
from pathlib import Path

import numpy

from samestep.records import codec
from samestep.records.timeline import TIMELINE_SUFFIX, Entry, Milestone


@dataclass(frozen=True)
class Timeline:
    """The entries of all processes, those of each in their order."""

    entries: list[Entry]

    @classmethod
    def read(cls, folder: Path) -> Timeline:
        texts = (file.read_text(encoding="utf-8") for file in sorted(folder.glob(f"*{TIMELINE_SUFFIX}")))
        # A process that was stopped may have left half a line.
        return cls([codec.loads(Entry, line) for text in texts for line in text.split("\n")[:-1]])

    def of(self, kind: str, rank: int | None = None) -> list[Entry]:
        """The entries of that kind in the command's first training."""
        return [entry for entry in self._by_kind.get(kind, ()) if entry.is_first_stage and rank in (None, entry.rank)]

    def weights(self, step: int, rank: int) -> dict[str, numpy.ndarray]:
        """The digests of a rank's trained weights after that step, if they were kept."""
        entry = next((entry for entry in self.of("weights", rank) if entry.step == step), None)
        return {key: numpy.array(digest) for key, digest in entry.weights.items()} if entry else {}

    def whole_weights(self, step: int, ranks: int) -> dict[str, numpy.ndarray]:
        """Regions are added up. Nothing is known unless every rank has told of its own."""
        by_rank = [self.weights(step, rank) for rank in range(ranks)]
        parts = {key: digest for own in reversed(by_rank) for key, digest in own.items()} if all(by_rank) else {}
        whole: dict[str, numpy.ndarray] = {}
        for key, digest in parts.items():
            name, _, region = key.rpartition("@")
            if not region or f"{name}@" not in parts:
                whole[name] = whole.get(name, 0) + digest
        return whole

    @property
    def last_step(self) -> int:
        return max((entry.step for entry in self.entries), default=0)

    @property
    def reached(self) -> list[Milestone]:
        kinds = {"step" if kind == "update" else kind for kind in self._by_kind}
        return [milestone for milestone in typing.get_args(Milestone) if milestone in kinds]

    @functools.cached_property
    def _by_kind(self) -> dict[str, list[Entry]]:
        kinds: dict[str, list[Entry]] = {}
        for entry in self.entries:
            kinds.setdefault(entry.kind, []).append(entry)
        return kinds
