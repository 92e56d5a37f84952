"""What the check `fit` measured, in words and as bars against the size of the GPU."""

from __future__ import annotations

from dataclasses import dataclass

from samestep.records.fit import Fit
from samestep.records.usage import readable_bytes
from samestep.report.charts import BOTTOM, LEFT, RIGHT, TOP, Point


@dataclass(frozen=True)
class Bar:
    """One phase on its fullest rank. Each part has its kind, its upper edge, and words for its size."""

    name: str
    x: float
    width: float
    parts: list[tuple[str, float, str]]


@dataclass(frozen=True)
class FitChart:
    bars: list[Bar]
    #: The line of the GPU's size.
    limit: Point


def fit_rows(fit: Fit | None) -> list[tuple[str, str]]:
    """Return labelled lines: the peaks of each phase, the host's memory, and what was assumed."""
    if not fit:
        return []
    lines = [
        f"{phase.name}: {_by_rank(phase.allocated_bytes)} allocated, {_by_rank(phase.reserved_bytes)} reserved"
        for phase in fit.phases
    ]
    lines.append(f"each GPU also needs about {readable_bytes(fit.allowance_bytes)} outside torch's allocator")
    host = f"tensors take up to {readable_bytes(sum(fit.host_bytes))} in all, {_by_rank(fit.host_bytes)} for a rank"
    rows = [("" if number else "memory", line) for number, line in enumerate(lines)]
    return [*rows, ("host", host), *(("assumed", sentence) for sentence in fit.assumptions)]


def _by_rank(sizes: list[int]) -> str:
    """A rank that took no part in a phase, as in saving, has no peak there."""
    least, most = (readable_bytes(choose(filter(None, sizes), default=0)) for choose in (min, max))
    return most if least == most else f"{least} to {most} (rank {sizes.index(max(sizes))})"


def fit_chart(fit: Fit) -> FitChart:
    peaks = {
        each.name: [max(each.reserved_bytes, default=0), max(each.allocated_bytes, default=0)] for each in fit.phases
    }
    highest = max([fit.gpu_bytes, 1, *(sizes[0] + fit.allowance_bytes for sizes in peaks.values())])
    step = (RIGHT - LEFT) / max(len(peaks), 1)

    def y(size: int) -> float:
        return round(BOTTOM - size / highest * (BOTTOM - TOP), 1)

    bars = []
    for number, (name, (reserved, allocated)) in enumerate(peaks.items()):
        # Each part reaches down to the axis, and is covered by the next.
        sizes = {"reserved": reserved, "allocated": allocated, "outside": 0}
        parts = [
            (kind, y(size + fit.allowance_bytes), f"{name}: {readable_bytes(size or fit.allowance_bytes)} {kind}")
            for kind, size in sizes.items()
        ]
        bars.append(Bar(name, round(LEFT + (number + 0.15) * step, 1), round(0.7 * step, 1), parts))
    return FitChart(bars, Point(LEFT - 6, y(fit.gpu_bytes), readable_bytes(fit.gpu_bytes)))
