"""Handing the optimizers of all replays the same gradient, so that their updates differ only by what they do."""

from __future__ import annotations

import collections
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from samestep.worker.observe.parts import Part, directly, host_copy
from samestep.worker.replay.weights import is_first_to_store, packed, unpacked

Settings = dict[str, Any]


class _Entry(NamedTuple):
    name: str
    content: tuple[str, int]
    #: None where another rank has stored the same content.
    stored: Part | None
    settings: Settings


def settings_of(group: dict[str, Any]) -> Settings:
    """The numbers of a parameter group, such as its rate and its betas."""

    def is_number(value: Any) -> bool:
        return isinstance(value, float) or (type(value) in (list, tuple) and all(type(v) is float for v in value))

    return {name: value for name, value in group.items() if name != "params" and is_number(value)}


def store_gradients(folder: Path, step: int, rank: int, handed: list[tuple[Part, Settings]]) -> None:
    with (folder / f"gradients-{step}-{rank}").open("wb") as file:
        for part, settings in handed:
            # Ranks mostly hold the same gradient, which is stored once, under its checksum.
            is_first = is_first_to_store(folder, "gradient", step, part.key, checksum := part.checksum())
            pickle.dump(_Entry(part.name, (part.key, checksum), packed(part) if is_first else None, settings), file)


class RecordedGradient:
    """The gradient of one recorded step: one rank's own, or the mean over all ranks' copies of each element."""

    def __init__(self, folder: Path, step: int, rank: int | None) -> None:
        self.settings: dict[str, Settings] = {}
        self._sums: dict[str, Any] = {}
        files = {int(path.name.rpartition("-")[2]): list(_read(path)) for path in folder.glob(f"gradients-{step}-*")}
        stored = {entry.content: entry.stored for entries in files.values() for entry in entries if entry.stored}
        entries = [entry for owner in sorted(files) if rank in (None, owner) for entry in files[owner]]
        copies = collections.Counter(entry.content[0] for entry in entries)
        alike = collections.Counter(entry.content for entry in entries)
        for entry in {entry.content: entry for entry in entries}.values():
            part, share = unpacked(stored[entry.content]), alike[entry.content] / copies[entry.content[0]]
            with directly(part.tensor):
                values = host_copy(part.tensor, torch.float32) * share
                whole = self._sums.setdefault(entry.name, values.new_zeros(part.size))
                if whole.numel() == part.size:
                    part.write(whole, part.read(whole) + values)
            self.settings[entry.name] = entry.settings

    def put_into(self, part: Part, factor: float) -> None:
        """`part` is a view of a gradient. One that the recorded step lacked becomes zero."""
        whole = self._sums.get(part.name)
        if whole is None or whole.numel() != part.size:
            part.tensor.zero_()
        else:
            part.fill(whole if factor == 1 else whole * factor)


def _read(path: Path) -> Iterator[_Entry]:
    with path.open("rb") as file:
        while file.peek(1):
            yield pickle.load(file)
