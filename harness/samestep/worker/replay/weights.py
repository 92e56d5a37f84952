"""Carrying the weights of each recorded step to a replay."""

from __future__ import annotations

import collections
import hashlib
import pickle
from collections.abc import Set
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy
import torch

from samestep.worker.observe.models import Models
from samestep.worker.observe.parts import Part, Weight, directly


class WeightWriter:
    """Stores the weights that each step of a recorded run starts from. Unchanged ones are stored once."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._checksums: dict[str, int] = {}
        self._taken: list[Part] = []

    def take(self, weights: list[Weight]) -> None:
        """Other ranks than the first may hold other weights, as the stages of a pipeline do, or shards of the same."""
        self._taken = [
            weight.parts[0].on_cpu() for weight in weights if weight.parts and weight.parts[0].tensor.numel()
        ]

    def write(self, step: int, rank: int, stale: Set[str]) -> None:
        """Weights that may be `stale` here go into a file that is read before all others."""
        for part in self._taken:
            if self._checksums.get(part.key) != (checksum := part.checksum()):
                self._checksums[part.key] = checksum
                if is_first_to_store(self._folder, "weights", step, part.key, checksum):
                    prefix = "stale-" if part.name in stale else ""
                    with (self._folder / f"weights-{step}-{prefix}{rank}").open("ab") as file:
                        pickle.dump(packed(part), file)
        self._taken = []


def is_first_to_store(folder: Path, *content: object) -> bool:
    """Whether no other rank stores the same. Of the ranks that ask at once, one is told so."""
    try:
        (folder / f"claim-{hashlib.blake2b(repr(content).encode(), digest_size=12).hexdigest()}").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class WeightReader:
    """Gives a replay the weights of its recording before each step, so that no difference can add up."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._wholes: dict[str, Any] = {}
        self._step = 0

    def give(self, models: Models, weights: list[Weight], step: int) -> list[Weight]:
        """Return the weights, under their recorded names."""
        while self._step < step:
            self._step += 1
            # Where ranks differ, as in their running statistics, the first rank's copy is read last.
            for path in sorted(self._folder.glob(f"weights-{self._step}-*"), reverse=True):
                self._read(path)
        weights = models.weights() if self._match_names(models, weights) else weights
        for part in (part for weight in weights for part in (*weight.parts, *weight.master_copies)):
            whole = self._wholes.get(part.name)
            if whole is not None and whole.numel() == part.size:
                part.fill(whole)
        return weights

    def _match_names(self, models: Models, weights: list[Weight]) -> bool:
        """One process may nest its modules otherwise than a rank does. Returns whether any weight was renamed."""
        sizes = {weight.parts[0].name: weight.parts[0].size for weight in weights if weight.parts}
        unclaimed = collections.defaultdict(list)
        for name in sorted(self._wholes.keys() - sizes.keys()):
            unclaimed[_path_of(name)[0], self._wholes[name].numel()].append(name)
        unknown = [name for name in sizes if name not in self._wholes]
        pairs = [
            (_likeness(own, name), own, name) for own in unknown for name in unclaimed[_path_of(own)[0], sizes[own]]
        ]
        taken: set[str] = set()
        for _, own, name in sorted(pairs, key=lambda pair: pair[0], reverse=True):
            if own not in models.recorded_names and name not in taken:
                models.recorded_names[own] = name
                taken.add(name)
        return bool(taken)

    def _read(self, path: Path) -> None:
        with path.open("rb") as file:
            while file.peek(1):
                part = unpacked(pickle.load(file))
                if part.name not in self._wholes or self._wholes[part.name].numel() != part.size:
                    with directly(part.tensor):
                        self._wholes[part.name] = part.tensor.new_zeros(part.size)
                part.write(self._wholes[part.name], part.tensor)


def packed(part: Part) -> Part:
    """Return a part on the CPU with bytes in place of its arrays, so that any release can read it back."""
    stored = str(part.tensor.dtype).removeprefix("torch."), tuple(part.tensor.shape), part.bytes().tobytes()
    return replace(part, tensor=stored, positions=None if part.positions is None else part.positions.tobytes())


def unpacked(part: Part) -> Part:
    dtype, shape, content = part.tensor
    flat = torch.from_numpy(numpy.frombuffer(bytearray(content), "uint8"))
    with directly(flat):
        tensor = flat.view(getattr(torch, dtype)).view(shape)
    positions = None if part.positions is None else numpy.frombuffer(bytearray(part.positions), "int64")
    return Part(part.name, part.frame, part.start, tensor, positions)


def _path_of(name: str) -> list[str]:
    """The attributes that lead to a weight, the innermost first."""
    return [word for word in reversed(name.partition(":")[2].split(".")) if word != "module"]


def _likeness(own: str, other: str) -> int:
    return [*(one == two for one, two in zip(_path_of(own), _path_of(other), strict=False)), False].index(False)
