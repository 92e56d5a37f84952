"""The geometry of a rank's memory over a step. The template draws it as stacked areas in inline SVG."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from samestep.records.usage import KINDS, Timeline, readable_bytes
from samestep.report.charts import BOTTOM, HEIGHT, LEFT, RIGHT, TOP, Point
from samestep.report.stored import StoredCase

#: The width of a letter of a phase's name. A phase that is narrower than its name goes without it.
_LETTER = 5


@dataclass(frozen=True)
class Band:
    """The area of one kind of memory."""

    kind: str
    path: str
    label: str


@dataclass(frozen=True)
class MemoryChart:
    """The memory of one rank, or of several that use the same, from the start of a step to its end."""

    title: str
    bands: list[Band]
    #: The position of each change of phase, and the names of the phases that have room for them.
    borders: list[float]
    x_ticks: list[Point]
    y_ticks: list[Point]
    caption: str


def memory_charts(case: StoredCase) -> list[MemoryChart]:
    charts = []
    for timeline, alike in itertools.groupby(enumerate(case.usage.timelines), lambda numbered: numbered[1]):
        first, *others = (rank for rank, _ in alike)
        if any(map(any, timeline.bytes.values())):
            charts.append(_chart(f"ranks {first} to {others[-1]}" if others else f"rank {first}", timeline))
    return charts


def _chart(title: str, timeline: Timeline) -> MemoryChart:
    count = len(timeline.phases)
    kinds = {kind: timeline.bytes[kind] for kind in KINDS if any(timeline.bytes.get(kind, ()))}
    totals = [sum(sizes[moment] for sizes in kinds.values()) for moment in range(count)]
    peak = max(totals) or 1

    def x(edge: float) -> float:
        return round(LEFT + edge / count * (RIGHT - LEFT), 1)

    def y(size: float) -> float:
        return round(BOTTOM - size / peak * (BOTTOM - TOP), 1)

    bands, tops = [], [0] * count
    for kind, sizes in kinds.items():
        tops = [below + size for below, size in zip(tops, sizes, strict=True)]
        # Each band reaches down to the axis, and is covered by the bands beneath it, which are drawn later.
        runs = [(height, len(list(same))) for height, same in itertools.groupby(map(y, tops))]
        ends = itertools.accumulate(length for _, length in runs)
        stairs = "".join(f"V{height}H{x(end)}" for (height, _), end in zip(runs, ends, strict=True))
        bands.append(Band(kind, f"M{LEFT},{BOTTOM}{stairs}V{BOTTOM}Z", f"{kind}: up to {readable_bytes(max(sizes))}"))
    borders, names, start = [], [], 0
    for phase, moments in itertools.groupby(timeline.phases):
        end = start + len(list(moments))
        borders += [x(start)] if start else []
        if x(end) - x(start) >= _LETTER * len(phase):
            names.append(Point(x((start + end) / 2), HEIGHT - 8, phase))
        start = end
    highest = totals.index(max(totals))
    parts = ", ".join(f"{kind} {readable_bytes(sizes[highest])}" for kind, sizes in kinds.items() if sizes[highest])
    levels = [Point(LEFT - 6, y(size), readable_bytes(size) if size else "0") for size in (0, peak / 2, peak)]
    caption = f"peak of {readable_bytes(max(totals))} in the {timeline.phases[highest]} phase: {parts}"
    return MemoryChart(title, bands, borders, names, levels, caption)


def usage_rows(case: StoredCase) -> list[tuple[str, str]]:
    """Return the labelled lines that give a case's usage, and that of its measuring runs, on the busiest rank."""
    usage, rows = case.usage, []
    if usage.peak_bytes:
        sent, calls = readable_bytes(max(usage.collective_bytes, default=0)), max(usage.collectives, default=0)
        traffic = f"; a step sends {sent} in {calls} collective{'s' if calls > 1 else ''}" if calls else ""
        rows.append(("usage", f"peak memory {readable_bytes(max(usage.peak_bytes))}{traffic}"))
    if measured := case.measured_usage:
        changes = (
            f"{name} " + " -> ".join(readable_bytes(max(sizes, default=0)) for sizes in sides)
            for name, *sides in (
                ("peak memory", measured.base.peak_bytes, measured.head.peak_bytes),
                ("a step's traffic", measured.base.collective_bytes, measured.head.collective_bytes),
            )
        )
        rows.append(("measured", f"at full size, from base to head: {', '.join(changes)}"))
    return rows
