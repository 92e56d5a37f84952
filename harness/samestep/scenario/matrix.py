"""Expanding a scenario into its cases."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from samestep.scenario.case import Case, case_id
from samestep.scenario.document import Route
from samestep.scenario.points import Points
from samestep.scenario.schema import ScenarioFile, written
from samestep.scenario.settings import FEASIBILITY, IMPLYING, Settings

MAX_CASES = 100_000
MAX_PAIRS = 5_000

IDLE_GPUS = "`gpus` has no effect, because `single` runs on one GPU; set `parallelism` to a mode such as ddp"
#: Settings that only some cases read: the value that asks for nothing, whether a case reads it, and the warning.
_SOMETIMES_READ: dict[str, tuple[Any, Callable[[Settings], bool], str]] = {
    "gpus": (1, lambda case: case.uses_several_gpus, IDLE_GPUS),
    "nodes": (1, lambda case: case.mode.distributed, "`nodes` has no effect, because every case runs as one process"),
    "params": (
        {},
        lambda case: ":" in case.trainer,
        "`params` has no effect, because only a trainer of your own reads it; see `trainer_args`",
    ),
    "resume_at": (
        Settings.model_fields["resume_at"].default,
        lambda case: "resume" in case.checks,
        "`resume_at` has no effect, because no case has `resume` among its `checks`",
    ),
}


def why_too_large(scenario: ScenarioFile) -> str | None:
    lengths = [len(values) for values in written(scenario.matrix).values()]
    size, limit, unit = math.prod(lengths), MAX_CASES, "cases"
    if scenario.coverage == "pairwise":
        size, limit, unit = sum(map(math.prod, itertools.combinations(lengths, 2))), MAX_PAIRS, "pairs of values"
    return f"{size:,} {unit}; the limit is {limit:,}" if size > limit else None


def expand(scenario: ScenarioFile, file: Path) -> list[Case]:
    points = list(_points(scenario))
    listed = {name for section in (scenario.matrix, *scenario.include) for name in section.model_fields_set}
    varying = {name for name in listed if any(getattr(point, name) != getattr(points[0], name) for point in points)}
    expectations = [(written(expectation.when), expectation) for expectation in scenario.expect]
    stacks = written(scenario.matrix).get("stack", [])
    cases: dict[str, Case] = {}
    folder = file.resolve().parent
    for settings in points:
        name = plain_name = case_id(settings, varying)
        namesakes = itertools.count(2)
        while name in cases and cases[name].settings.__dict__ != settings.__dict__:
            name = f"{plain_name}-{next(namesakes)}"
        expected = tuple(expectation for when, expectation in expectations if _matches(when, settings))
        baseline = stacks[0] if settings.stack in stacks[1:] else None
        cases.setdefault(name, Case(name, settings, scenario.name or file.stem, file, expected, baseline, folder))
    return list(cases.values())


def idle_entries(scenario: ScenarioFile, cases: Sequence[Case]) -> Iterator[tuple[Route, str]]:
    """The place of each entry that has no effect, and a sentence that says so."""
    axes = written(scenario.matrix)
    points = Points(_fixed(scenario), axes)

    def removes_a_case(exclusion: dict[str, Any]) -> bool:
        found = points.find({}, [lambda as_written, point: _excludes(exclusion, point, as_written, axes)])
        return found is not None and bool(axes or not scenario.include)

    for index, exclusion in enumerate(scenario.exclude):
        if not removes_a_case(written(exclusion)):
            remark = "; cases under `include` are never excluded" if scenario.include else ""
            yield ("exclude", index), f"this exclusion matches no case of the matrix, so it has no effect{remark}"
    for start, section in (((), scenario), (("matrix",), scenario.matrix)):
        given = written(section)
        for name, (neutral, is_read, warning) in _SOMETIMES_READ.items():
            if given.get(name, neutral) not in (neutral, [neutral]) and not any(is_read(c.settings) for c in cases):
                yield (*start, name), warning
        if "steps" in given and (scenario.rows or all(axes.get("rows") or [None])):
            yield (*start, "steps"), "`steps` has no effect, because `rows` and `epochs` decide the number of steps"
    for index, extra in enumerate(scenario.include):
        point = _fixed(scenario).model_copy(update=written(extra))
        if written(extra).get("gpus", 1) > 1 and not point.uses_several_gpus:
            yield ("include", index, "gpus"), IDLE_GPUS
    used = {id(expectation) for case in cases for expectation in case.expectations}
    for index, expectation in enumerate(scenario.expect):
        if id(expectation) not in used:
            yield ("expect", index), "the `when` of this expectation matches no case, so it has no effect"


def _points(scenario: ScenarioFile) -> Iterator[Settings]:
    fixed, axes = _fixed(scenario), written(scenario.matrix)
    exclusions = [written(exclusion) for exclusion in scenario.exclude]
    if scenario.coverage == "pairwise" and axes:
        chosen: Iterable[dict[str, Any]] = _pairwise(fixed, axes, exclusions)
    else:
        chosen = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    for values in chosen if axes or not scenario.include else ():
        as_written = fixed.model_copy(update=values)
        point = as_written.with_implications()
        if not any(_excludes(exclusion, point, as_written, axes) for exclusion in exclusions):
            yield point
    for extra in scenario.include:
        yield fixed.model_copy(update=written(extra)).with_implications()


def _fixed(scenario: ScenarioFile) -> Settings:
    return Settings().model_copy(update={k: v for k, v in written(scenario).items() if k in Settings.model_fields})


def _pairwise(fixed: Settings, axes: dict[str, list[Any]], exclusions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """No pair is spent on a case that would be excluded or skipped."""
    from samestep.scenario.pairwise import Rule, covering_points  # rarely needed, and slow to import

    def outside(exclusion: dict[str, Any]) -> Rule:
        names = {*exclusion, *(IMPLYING[name] for name in exclusion if name in IMPLYING)}
        return names, lambda as_written, point: not _excludes(exclusion, point, as_written, axes)

    is_possible: Rule = (FEASIBILITY, lambda _, point: point.why_impossible() is None)
    return covering_points(Points(fixed, axes), [is_possible, *map(outside, exclusions)])


def _matches(choices: dict[str, list[Any]], point: Settings) -> bool:
    return all(getattr(point, name) in values for name, values in choices.items())


def _excludes(choices: dict[str, list[Any]], point: Settings, as_written: Settings, axes: dict[str, Any]) -> bool:
    """An implication may have replaced an axis's value; an exclusion can name either."""
    return all(
        getattr(point, name) in values or (name in axes and getattr(as_written, name) in values)
        for name, values in choices.items()
    )
