"""Cutting a matrix to a set of points in which every two values of different settings meet."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import covertable

Point = dict[str, Any]
#: The settings that a rule looks at, and whether it allows given values of them.
Rule = tuple[Collection[str], Callable[[Point], bool]]


def covering_points(axes: dict[str, list[Any]], rules: Sequence[Rule]) -> list[Point]:
    """Return points that cover every allowed pair. A matrix always gives the same, in the order of its product."""
    # By position, because values such as `stack` cannot be hashed.
    positions = {name: list(range(len(values))) for name, values in axes.items()}

    def constraint(names: Collection[str], allows: Callable[[Point], bool]) -> dict[str, Any]:
        used = [name for name in axes if name in names]
        return {"operator": "fn", "requires": used, "evaluate": lambda row: allows({n: axes[n][row[n]] for n in used})}

    constraints = [constraint(*rule) for rule in rules]
    if len(axes) > 2:
        rows = list(covertable.make_async(positions, constraints=constraints))
    else:
        every_row = (dict(zip(axes, row, strict=True)) for row in itertools.product(*positions.values()))
        rows = [row for row in every_row if all(entry["evaluate"](row) for entry in constraints)]
    rows.sort(key=lambda row: [row[name] for name in axes])
    return [{name: values[row[name]] for name, values in axes.items()} for row in rows]
