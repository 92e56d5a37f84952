"""Cutting a matrix to a set of points in which every two values of different settings meet."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import covertable

from samestep.scenario.points import Condition, Points, Row

#: A condition, with the settings that it mostly depends on. They only guide the first choice of points.
Rule = tuple[Collection[str], Condition]
Pair = tuple[tuple[str, int], ...]


def covering_points(points: Points, rules: Sequence[Rule]) -> list[dict[str, Any]]:
    """Return points that cover every allowed pair. A matrix always gives the same, in the order of its product."""
    conditions = [condition for _, condition in rules]
    rows = [row for row in _first_choice(points, rules) if points.find(row, conditions)]
    covered = {pair for row in rows for pair in _pairs_in(points, row)}
    missing = [pair for pair in _all_pairs(points) if pair not in covered and _row_with(points, dict(pair), conditions)]
    while missing:
        wanted: Row = {}
        for pair in missing:
            fits = all(wanted.get(name, position) == position for name, position in pair)
            if fits and (row := _row_with(points, wanted | dict(pair), conditions)):
                wanted, best = wanted | dict(pair), row
        rows.append(best)
        covered.update(_pairs_in(points, best))
        missing = [pair for pair in missing if pair not in covered]
    rows.sort(key=lambda row: [row[name] for name in points.axes])
    return [points.values(row) for row in rows]


def _first_choice(points: Points, rules: Sequence[Rule]) -> list[Row]:
    positions = {name: range(len(values)) for name, values in points.axes.items()}
    if len(positions) <= 2:
        return [dict(zip(positions, row, strict=True)) for row in itertools.product(*positions.values())]

    def constraint(names: Collection[str], condition: Condition) -> dict[str, Any]:
        def allows(row: Row) -> bool:
            written = points.at({name: row[name] for name in used})
            return condition(written, written.with_implications())

        used = [name for name in positions if name in names]
        return {"operator": "fn", "requires": used, "evaluate": allows}

    factors = {name: list(numbers) for name, numbers in positions.items()}
    return list(covertable.make_async(factors, constraints=[constraint(*rule) for rule in rules]))


def _all_pairs(points: Points) -> Iterator[Pair]:
    choices = [[(name, position) for position in range(len(values))] for name, values in points.axes.items()]
    return (pair for two in itertools.combinations(choices, 2) for pair in itertools.product(*two))


def _pairs_in(points: Points, row: Row) -> Iterator[Pair]:
    """A value that an implication replaces, as one process does `gpus: 4`, is not tested by the row."""
    point = points.at(row).with_implications()
    kept = [(name, row[name]) for name, value in points.values(row).items() if getattr(point, name) == value]
    return itertools.combinations(kept, 2)


def _row_with(points: Points, wanted: Row, conditions: Sequence[Condition]) -> Row | None:
    values = points.values(wanted).items()
    return points.find(wanted, [*conditions, lambda _, point: all(getattr(point, k) == v for k, v in values)])
