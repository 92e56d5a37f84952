"""Expanding a scenario into its cases."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from samestep.scenario.case import Case, case_id
from samestep.scenario.schema import ScenarioFile, written
from samestep.scenario.settings import Settings

MAX_CASES = 100_000


def matrix_size(scenario: ScenarioFile) -> int:
    return math.prod(len(values) for values in written(scenario.matrix).values())


def expand(scenario: ScenarioFile, file: Path) -> list[Case]:
    points = list(_points(scenario))
    varying = {
        name
        for name in Settings.model_fields
        if any(getattr(point, name) != getattr(points[0], name) for point in points)
    }
    expectations = [(written(expectation.when), expectation) for expectation in scenario.expect]
    stacks = written(scenario.matrix).get("stack", [])
    cases: dict[str, Case] = {}
    for settings in points:
        name = plain_name = case_id(settings, varying)
        namesakes = itertools.count(2)
        while name in cases and cases[name].settings.__dict__ != settings.__dict__:
            name = f"{plain_name}-{next(namesakes)}"
        expected = tuple(expectation for when, expectation in expectations if _matches(when, settings))
        baseline = stacks[0] if settings.stack in stacks[1:] else None
        cases.setdefault(name, Case(name, settings, scenario.name or file.stem, file, expected, baseline))
    return list(cases.values())


def _points(scenario: ScenarioFile) -> Iterator[Settings]:
    fixed = Settings.model_construct(**{name: getattr(scenario, name) for name in Settings.model_fields})
    axes = written(scenario.matrix)
    exclusions = [written(exclusion) for exclusion in scenario.exclude]
    if axes or not scenario.include:
        for values in itertools.product(*axes.values()):
            as_written = fixed.model_copy(update=dict(zip(axes, values, strict=True)))
            point = as_written.with_implications()
            if not any(_excludes(exclusion, point, as_written, axes) for exclusion in exclusions):
                yield point
    for extra in scenario.include:
        yield fixed.model_copy(update=written(extra)).with_implications()


def _matches(choices: dict[str, list[Any]], point: Settings) -> bool:
    return all(getattr(point, name) in values for name, values in choices.items())


def _excludes(choices: dict[str, list[Any]], point: Settings, as_written: Settings, axes: dict[str, Any]) -> bool:
    """An implication may have replaced an axis's value; an exclusion can name either."""
    return all(
        getattr(point, name) in values or (name in axes and getattr(as_written, name) in values)
        for name, values in choices.items()
    )
