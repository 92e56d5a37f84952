"""The drawing of where two sides part: the stages of a step, the gap at each module, and each loss's factors."""

from __future__ import annotations

import math
import typing
from dataclasses import dataclass

from samestep.records.finding import Finding, Stage
from samestep.records.inspection import Factor

#: Bars span the shares from 1e-8 to 10, on a logarithmic scale.
_SMALLEST, _LARGEST = -8, 1


@dataclass(frozen=True)
class Bar:
    """The gap at one module in one pass."""

    #: In percent of the drawing's height.
    height: float
    is_beyond: bool
    label: str


@dataclass(frozen=True)
class FactorRow:
    """One factor of a loss, as the page lists it."""

    amount: str
    location: str
    source: str
    is_blamed: bool


def stage_states(finding: Finding) -> list[tuple[str, str]]:
    """Each stage with `before`, `parts` or `after`."""
    stages = typing.get_args(Stage)
    first = stages.index(finding.stage)
    return [(stage, "before" if i < first else "parts" if i == first else "after") for i, stage in enumerate(stages)]


def bars(finding: Finding) -> dict[str, list[Bar]]:
    """For each pass, its modules in the order in which it reaches them."""
    if not (parting := finding.parting) or not parting.modules:
        return {}

    def bar(name: str, gap: float | None) -> Bar:
        if gap is None:
            return Bar(100.0, True, f"{name}: not finite")
        share = (math.log10(max(gap, 10.0**_SMALLEST)) - _SMALLEST) / (_LARGEST - _SMALLEST)
        return Bar(round(100 * min(max(share, 0.02), 1), 1), gap > (parting.bound or 0), f"{name}: {gap:.2g}")

    return {
        "forward": [bar(module.name, module.forward) for module in parting.modules],
        "backward": [bar(module.name, module.backward) for module in reversed(parting.modules)],
    }


def factor_lists(finding: Finding) -> list[tuple[str, list[FactorRow]]]:
    def row(factor: Factor, is_first: bool) -> FactorRow:
        value, places = factor.value, [place.location for place in (factor.place, factor.origin) if place]
        amount = (
            "mean" if not value else f"÷ {1 / value:.6g}" if abs(value) < 1 else f"\N{MULTIPLICATION SIGN} {value:.6g}"
        )
        source = factor.place.source if factor.place else None
        return FactorRow(amount, ", counted at ".join(places), source or "", is_first and finding.location in places)

    if not (parting := finding.parting) or not any(parting.factors):
        return []
    sides = enumerate(zip(parting.sides, parting.factors, strict=False))
    return [(side, [row(factor, not index) for factor in factors]) for index, (side, factors) in sides]
