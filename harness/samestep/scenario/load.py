"""From files to cases, with errors that give file and line."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from samestep.credentials import hide
from samestep.errors import UsageError
from samestep.scenario.case import Case, case_id
from samestep.scenario.document import Document, Route, read_document
from samestep.scenario.matrix import IDLE_GPUS, expand, idle_entries, why_too_large
from samestep.scenario.names import known_name, unknown_name
from samestep.scenario.recognize import looks_like_scenario
from samestep.scenario.schema import Expectation, ScenarioFile, written
from samestep.scenario.settings import Settings
from samestep.scenario.values import KeyProblem
from samestep.scenario.vocabulary import SUFFIXES

_PLAIN_WORDS = {
    "missing": "is required",
    "model_type": "must be a mapping of keys to values",
    "dict_type": "must be a mapping of keys to values",
    "too_short": "needs at least one value",
}


def shipped_folder() -> Path:
    package = Path(__file__).resolve().parents[1]
    in_wheel = package / "scenarios"
    return in_wheel if in_wheel.is_dir() else package.parents[1] / "scenarios"


def load_cases(names: Sequence[str], warn: Callable[[str], None] | None = None) -> list[Case]:
    """The cases of files, folders and shipped scenarios. With none named, those of the smoke scenario."""
    if not names:
        return load_scenario(shipped_folder() / "smoke.yaml", warn)
    files = {file.resolve(): file for name in names for file in _files(name)}
    return [case for file in files.values() for case in load_scenario(file, warn)]


def load_scenario(path: Path, warn: Callable[[str], None] | None = None) -> list[Case]:
    """`warn` is told of each entry that has no effect, with its file and line."""
    document = read_document(path)
    if not isinstance(document.data, dict) or not document.data:
        raise document.error((), "expected a scenario: a mapping with keys such as trainer, parallelism and matrix")
    try:
        scenario = ScenarioFile.model_validate(document.data, context={"folder": path.resolve().parent})
    except ValidationError as error:
        problems = (_located(document, problem) for problem in error.errors())
        raise UsageError("\n".join(dict.fromkeys(map(str, problems)))) from None
    for name in written(scenario.matrix).keys() & scenario.model_fields_set:
        raise document.error(_as_typed(document, (name,)), f"{name} is set both here and under `matrix`; keep one")
    for index, exclusion in enumerate(scenario.exclude):
        if not written(exclusion):
            raise document.error(_as_typed(document, ("exclude", index)), "an empty exclusion would remove every case")
    if problem_of_size := why_too_large(scenario):
        raise document.error(_as_typed(document, ("matrix",)), problem_of_size)
    cases = expand(scenario, path)
    if not cases:
        raise document.error(_as_typed(document, ("exclude",)), "the exclusions leave no case")
    for problem in filter(None, (case.settings.why_misplaced() for case in cases)):
        raise document.error(_as_typed(document, (problem.split()[0],)), problem)
    if warn:
        for route, sentence in idle_entries(scenario, cases):
            warn(str(document.error(_as_typed(document, route), sentence)))
    return cases


def make_case(settings: dict[str, Any], folder: Path, varying: Collection[str] = ()) -> Case:
    """A case from settings given in Python. Relative paths start at `folder`."""
    try:
        given = Settings.model_validate(settings, context={"folder": folder})
        point = given.with_implications()
    except ValidationError as error:
        raise UsageError("\n".join(map(_describe, error.errors()))) from None
    if problem := point.why_misplaced():
        raise UsageError(problem)
    is_idle = written(given).get("gpus", 1) > 1 and not point.uses_several_gpus
    return Case(case_id(point, varying), point, folder=folder, notes=(IDLE_GPUS,) if is_idle else ())


def expectation_of(signature: str) -> Expectation:
    """The expectation that `--expect` states, which is a signature or a check's name."""
    try:
        return Expectation.model_validate(
            {"signature" if ":" in signature else "check": signature, "reason": "--expect"}
        )
    except ValidationError as error:
        raise UsageError(f"--expect: {_describe({**error.errors()[0], 'loc': ()})}") from None


def _files(name: str) -> list[Path]:
    path = Path(name)
    if not path.exists():
        root = shipped_folder()
        shipped = {str(entry.relative_to(root).with_suffix("")): entry for entry in sorted(root.rglob("*"))}
        shipped = {key: entry for key, entry in shipped.items() if entry.suffix in ("", *SUFFIXES) and "__" not in key}
        if name not in shipped:
            raise UsageError(f"{name}: no such file, and an {unknown_name('shipped scenario', name, shipped)}")
        path = shipped[name]
    if not path.is_dir():
        return [path]
    files = [file for file in sorted(path.rglob("*")) if looks_like_scenario(file)]
    if not files:
        raise UsageError(f"{name}: this folder holds no scenario file")
    return files


def _located(document: Document, problem: ErrorDetails) -> UsageError:
    route: Route = problem["loc"]
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, KeyProblem):
        route = (*route, cause.key)
    return document.error(_as_typed(document, route), _describe(problem))


def _describe(problem: ErrorDetails) -> str:
    if problem["type"] == "value_error":
        message = str(problem["ctx"]["error"])
    else:
        got = hide(repr(problem["input"]))[:60]
        message = _PLAIN_WORDS.get(problem["type"]) or f"{problem['msg'].removeprefix('Input ')}, not {got}"
    keys = ".".join(key for key in problem["loc"] if isinstance(key, str))
    return f"{keys}: {message}" if keys else message


def _as_typed(document: Document, route: Route) -> Route:
    """The route through the file's own spelling of each key, and past lists that were left out around one value."""
    typed: Route = ()
    data = document.data
    for part in route:
        if isinstance(data, list) and isinstance(part, int):
            key: str | int | None = part
        elif isinstance(data, dict) and isinstance(part, str):
            key = part if part in data else next((name for name in data if known_name(name, [part])), None)
        else:
            continue
        if key is None:
            break
        typed, data = (*typed, key), data[key]
    return typed
