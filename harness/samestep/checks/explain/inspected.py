"""What is known of two sides that differ."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from samestep.checks.run import FinishedRun
from samestep.records.inspection import Call, CallKind, InspectedStep


@dataclass(frozen=True)
class Inspected:
    """One side of a difference. Without ranks, it could not be inspected."""

    name: str
    #: By rank, then by step.
    ranks: list[list[InspectedStep]] = field(default_factory=list)

    @classmethod
    def of(cls, name: str, runs: Sequence[FinishedRun | None]) -> Inspected:
        """Several runs stand for the ranks of one. Any that is missing leaves the side without ranks."""
        ranks = [recording.inspection for run in runs if run for recording in run.recordings]
        return cls(name, ranks if all(runs) and all(ranks) else [])

    def at(self, step: int) -> list[InspectedStep]:
        return [steps[step - 1] for steps in self.ranks if step <= len(steps)]

    def calls(self, step: int | None, *kinds: CallKind) -> list[Call]:
        """The distinct calls of any rank, in one step or in all."""
        steps = self.at(step) if step else [each for steps in self.ranks for each in steps]
        return list(dict.fromkeys(call for each in steps for call in each.calls if call.kind in kinds))


@dataclass(frozen=True)
class Difference:
    """How the numbers of the wrong side differ from those of the right one, in the first step in which they do."""

    step: int
    #: The ratio of the gradients' norms before clipping, and that of each parameter's.
    ratio: float
    parameter_ratios: dict[str, float]
    in_loss: bool
    in_gradient: bool
    in_clipping: bool
    #: The share by which two norms may differ through rounding.
    tolerance: float
    #: The wrong side's ranks split the model, so their modules' outputs are not the whole ones.
    splits_modules: bool = False
    #: The gradient points another way, which no factor in the loss explains.
    turns: bool = False


def ratio_of(value: float, expected: float) -> float:
    return value / expected if expected else 1.0 if not value else math.inf


def explains(factor: float | None, ratio: float) -> bool:
    """Whether a factor accounts for most of a ratio. Micro-batches of unequal size account for the rest."""
    if factor is None or factor <= 0 or not 0 < ratio < math.inf:
        return factor == ratio
    return ratio != 1 and abs(math.log(factor / ratio)) <= 0.25 * abs(math.log(ratio))
