"""The geometry of a line chart. The template draws it as inline SVG."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from samestep.report.stored import StoredCase

#: A curve, in which None stands for a number that was not finite.
Numbers = list[float | None]
WIDTH, HEIGHT = 300, 132
LEFT, RIGHT, TOP, BOTTOM = 56, 288, 10, 108

#: Beyond this many steps, markers would merge into a band.
_MOST_MARKERS = 24
#: The least range of an axis, relative to its values. A smaller one would draw rounding noise as a divergence.
_LEAST_RANGE = 1e-3
#: Larger values are drawn at this height, so that a range never overflows.
_LARGEST = 1e300
_QUANTITIES = {"loss": "Loss", "gradient_norm": "Gradient norm"}


@dataclass(frozen=True)
class Point:
    """A labelled position in a chart: a marker, or a tick of an axis."""

    x: float
    y: float
    label: str


@dataclass(frozen=True)
class Series:
    """The line of one run in a chart."""

    name: str
    path: str
    markers: list[Point]
    #: The steps whose value was not finite, at the top edge.
    breaks: list[Point]


@dataclass(frozen=True)
class Chart:
    """One quantity over the steps, for a run and for the runs that it is compared with."""

    title: str
    #: The run is last, so that it is drawn over what it is compared with.
    series: list[Series]
    x_ticks: list[Point]
    y_ticks: list[Point]
    #: What the picture shows, in words.
    caption: str


def case_charts(case: StoredCase) -> list[Chart]:
    base = case.comparison.base_curves if case.comparison else None
    runs = {"reference": case.reference_curves, "base": base, "run": case.curves}
    charts = []
    for quantity, title in _QUANTITIES.items():
        lines: dict[str, Numbers] = {
            name: [value if math.isfinite(value) else None for value in getattr(curves, quantity)]
            for name, curves in runs.items()
            if curves
        }
        if lines.get("run"):
            charts.append(line_chart(title, {name: values for name, values in lines.items() if values}))
    return charts


def line_chart(title: str, lines: dict[str, Numbers]) -> Chart:
    steps = max(map(len, lines.values()))
    finite = [_bounded(value) for values in lines.values() for value in values if value is not None]
    low, high = _range(finite)

    def x(step: int) -> float:
        share = (step - 1) / (steps - 1) if steps > 1 else 0.5
        return round(LEFT + 8 + share * (RIGHT - LEFT - 16), 1)

    def y(value: float) -> float:
        return round(BOTTOM - (_bounded(value) - low) / (high - low) * (BOTTOM - TOP), 1)

    marked_steps = sorted({1 + round(index * (steps - 1) / 4) for index in range(5)})
    levels = [low, (low + high) / 2, high] if finite else []
    return Chart(
        title,
        [_series(name, values, x, y) for name, values in lines.items()],
        [Point(x(step), HEIGHT - 8, str(step)) for step in marked_steps],
        [Point(LEFT - 6, y(level), label) for level, label in zip(levels, _distinct_labels(levels), strict=True)],
        _caption(lines),
    )


def _bounded(value: float) -> float:
    return max(-_LARGEST, min(value, _LARGEST))


def _range(values: Sequence[float]) -> tuple[float, float]:
    low, high = min(values, default=0.0), max(values, default=0.0)
    half = max((high - low) * 1.15, abs(high) * _LEAST_RANGE) / 2 or 1.0
    middle = (low + high) / 2
    return max(middle - half, 0.0) if low >= 0 else middle - half, middle + half


def _distinct_labels(levels: Sequence[float]) -> list[str]:
    """Format the levels with the fewest digits that place each label within a twentieth of the axis."""
    if not levels:
        return []
    size = max(abs(levels[0]), abs(levels[-1]))
    digits = max(3, math.floor(math.log10(size)) - math.floor(math.log10(levels[-1] - levels[0])) + 2)
    return [f"{level:.{digits}g}" for level in levels]


def _series(name: str, values: Numbers, x: Callable[[int], float], y: Callable[[float], float]) -> Series:
    points = [
        None if value is None else Point(x(step), y(value), f"{name}, step {step}: {value:.8g}")
        for step, value in enumerate(values, 1)
    ]
    pieces = [list(filter(None, piece)) for is_finite, piece in itertools.groupby(points, bool) if is_finite]
    path = "".join("M" + " ".join(f"{point.x},{point.y}" for point in piece) for piece in pieces)
    markers = [point for piece in pieces if len(values) <= _MOST_MARKERS or len(piece) == 1 for point in piece]
    broken = [step for step, value in enumerate(values, 1) if value is None][:_MOST_MARKERS]
    return Series(name, path, markers, [Point(x(step), TOP, f"{name}, step {step}: not finite") for step in broken])


def _caption(lines: dict[str, Numbers]) -> str:
    run = lines["run"]
    parts = [f"not finite at step {run.index(None) + 1}"] if None in run else []
    for name, other in lines.items():
        gaps = [
            (abs(own - theirs), step)
            for step, (own, theirs) in enumerate(zip(run, other, strict=False), 1)
            if own is not None and theirs is not None
        ]
        if name != "run" and gaps:
            gap, step = max(gaps)
            parts.append(f"largest gap to the {name} {gap:.1e}, at step {step}" if gap else f"equal to the {name}")
    return "; ".join(parts) or "no reference"
