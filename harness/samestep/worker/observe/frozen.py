"""Noticing when a weight changes that no optimizer trains."""

from __future__ import annotations

from samestep.records.recording import Recording
from samestep.worker.observe.models import Models
from samestep.worker.observe.parts import Weight


class FrozenWeights:
    def __init__(self, recording: Recording, models: Models) -> None:
        self._recording, self._models = recording, models
        self._checksums: dict[str, int] = {}

    def compare(self, weights: list[Weight], step: int) -> None:
        """Note what has changed during that step. A first step may still cast or gather weights, and does not count."""
        before = self._checksums
        self.remember(weights)
        for key in before.keys() & self._checksums.keys() if step > 1 else ():
            if before[key] != self._checksums[key]:
                self._recording.moved.setdefault(key.rpartition("@")[0], step)

    def remember(self, weights: list[Weight]) -> None:
        weights = [weight for weight in weights if weight.parts and not weight.is_buffer]
        untrained = self._models.left_to_others(weights)
        parts = (weight.parts[0] for weight in weights if not weight.is_trained or weight.parts[0].name in untrained)
        self._checksums = {part.key: part.on_cpu().checksum() for part in parts if part.tensor.numel()}
