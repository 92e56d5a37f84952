"""The two sides of a recording: a first run stores its steps, and a replay is given them."""

from __future__ import annotations

import collections
import functools
from collections.abc import Set
from pathlib import Path
from typing import Any

import torch

from samestep.records.replay import Replay
from samestep.worker.observe import rows
from samestep.worker.observe.models import Models
from samestep.worker.observe.parts import Part, Weight, gradients_of
from samestep.worker.replay.tape import TapeReader, TapeWriter
from samestep.worker.replay.updates import RecordedGradient, Settings, store_gradients
from samestep.worker.replay.weights import WeightReader, WeightWriter

#: Each optimizer's first steps are always stored. Further ones are, until their weights and gradients take this much.
_LEAST_STEPS = 3
_MOST_BYTES = 128 << 20


class Storing:
    """Stores each step's weights, inputs and gradient, for as long as they fit."""

    def __init__(self, folder: Path, *, is_compared: bool) -> None:
        #: Whether replays will repeat the step in progress.
        self.is_compared = is_compared
        self._folder, self._weights, self._tape = folder, WeightWriter(folder), TapeWriter()
        self._tape.is_storing = is_compared
        self._handed: list[tuple[Part, Settings]] = []
        self._bytes_per_step = 0

    def tape(self, rank: int) -> TapeWriter:
        return self._tape

    def begin_forward(self, models: Models, weights: list[Weight], step: int, rank: int) -> list[Weight]:
        if self.is_compared:
            self._weights.take(weights)
            # From the whole shapes, so that all ranks stop storing at the same step.
            trained = (weight.parts[0] for weight in weights if weight.parts and weight.is_trained)
            self._bytes_per_step = sum(8 * part.size for part in trained)
        return weights

    def hand_over(
        self, handed: list[tuple[Part, Settings]], groups: list[Any], weights: list[Weight], factor: float, step: int
    ) -> None:
        for part, settings in handed if self.is_compared else ():
            own = part.on_cpu()
            self._handed.append((own if factor == 1 else own.holding(own.tensor * factor), settings))

    def restore_settings(self) -> None:
        """The first run's optimizers are left as they are."""

    def end_step(self, step: int, rank: int, counts: collections.Counter[int], stale: Set[str]) -> None:
        if not self.is_compared:
            return
        self._weights.write(step, rank, stale)
        store_gradients(self._folder, step, rank, self._handed)
        self._handed = []
        is_early = min(counts.values()) < _LEAST_STEPS and max(counts.values()) < 2 * _LEAST_STEPS
        self.is_compared = self._tape.is_storing = is_early or (step + 1) * self._bytes_per_step <= _MOST_BYTES
        self._tape.begin_step(step + 1)

    def save(self, rank: int) -> None:
        self._tape.save(self._folder, rank)


class Replaying:
    """Gives each step its recorded weights and inputs, and its optimizer the recorded gradient and settings."""

    is_compared = True

    def __init__(self, replay: Replay) -> None:
        self._replay, self._folder = replay, Path(replay.source)
        self._weights, self._rank = WeightReader(self._folder), 0
        self._own_settings: list[tuple[dict[str, Any], Settings]] = []
        self._gradient = functools.lru_cache(1)(functools.partial(RecordedGradient, self._folder))
        self.tape = functools.cache(functools.partial(TapeReader, replay))

    def begin_forward(self, models: Models, weights: list[Weight], step: int, rank: int) -> list[Weight]:
        """Return the weights, under their recorded names."""
        self._rank = rank
        weights = self._weights.give(models, weights, 1 if self._replay.holds_weights else step)
        if self._replay.reseeds:
            rows.seed_everything(step + 2**31)
        return weights

    def hand_over(
        self, handed: list[tuple[Part, Settings]], groups: list[Any], weights: list[Weight], factor: float, step: int
    ) -> None:
        recorded = self._gradient(step, None if self._replay.dealing or self._replay.unsharded else self._rank)
        names = {id(weight.stepped.tensor): weight.stepped.name for weight in weights if weight.stepped}
        for group in groups:
            for parameter in group["params"]:
                if parameter.grad is None and names.get(id(parameter)) in recorded.settings:
                    parameter.grad = torch.zeros_like(parameter)  # only another rank's rows reach it
                elif hasattr(parameter.grad, "device_mesh") and parameter.grad.placements != parameter.placements:
                    parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
            parts = [part for part in gradients_of(group["params"], weights) if part.tensor.numel()]
            if any(parameter.grad is not None and parameter.grad.is_sparse for parameter in group["params"]):
                parts = []
            for part in parts:
                recorded.put_into(part, self._replay.gradient_factor / factor)
            # A script may scale its rate or its decay by the world size on purpose.
            if settings := next((recorded.settings[p.name] for p in parts if p.name in recorded.settings), None):
                self._own_settings.append((group, {name: group[name] for name in settings.keys() & group.keys()}))
                group.update({name: settings[name] for name in self._own_settings[-1][1]})

    def restore_settings(self) -> None:
        while self._own_settings:
            group, own = self._own_settings.pop()
            group.update(own)

    def end_step(self, step: int, rank: int, counts: collections.Counter[int], stale: Set[str]) -> None:
        self.tape(rank).begin_step(step + 1)
        if self._replay.reseeds:
            rows.seed_everything(step + 2**30)

    def save(self, rank: int) -> None:
        """A replay stores nothing for others."""
