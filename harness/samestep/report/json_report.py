"""The JSON that `--json` writes."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

from samestep.credentials import hide_within
from samestep.engine.results import CaseResult, Result
from samestep.records.finding import Finding
from samestep.scenario.case import Case

SCHEMA = 1


def finding_entry(finding: Finding) -> dict[str, Any]:
    return {**dataclasses.asdict(finding), "signature": finding.signature}


def scope_entries(result: CaseResult) -> dict[str, Any]:
    return {"checked": result.checked, "not_checked": result.not_checked, "changed": result.changed}


def case_entry(result: CaseResult, rerun: str | None = None) -> dict[str, Any]:
    case, stored = result.case, dataclasses.asdict(Result(**result.stored_fields()))
    return {
        "id": case.id,
        "scenario": case.scenario,
        "file": case.file and str(case.file),
        **stored,
        "findings": [finding_entry(finding) for finding in result.findings],
        "logs": result.logs and str(result.logs),
        "seconds": round(result.seconds, 3),
        "settings": case.settings.model_dump(mode="json"),
        **(dataclasses.asdict(result.config_changes) if result.config_changes else {}),
        "rerun": rerun,
    }


def cases_json(
    results: Sequence[CaseResult],
    rerun: Callable[[Case], str | None] = lambda _: None,
    *,
    selected: int | None = None,
    shard: tuple[int, int] | None = None,
    selection: str | None = None,
) -> str:
    """Return the JSON of `run`. `selected` counts the cases that were to run, also those that an interruption cut."""
    cases = [case_entry(result, rerun(result.case)) for result in results]
    count = len(cases) if selected is None else selected
    return to_json(shard=shard, selection=selection, selected=count, **config_changes_of(cases), cases=cases)


def config_changes_of(cases: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return the changed defaults and removed arguments of all compared cases, each once."""
    return {
        key: list({repr(entry): entry for case in cases for entry in case.get(key, ())}.values())
        for key in ("changed_defaults", "removed_arguments")
        if any(key in case for case in cases)
    }


#: For each kind of report, keys that it has and that a user's own JSON file would not.
_TELLING_KEYS = (
    *({"shard", "selected", "cases"}, {"failures", "cases"}, {"finding", "notes"}),
    *({"command", "exit_status", "findings"}, {"machine", "abilities"}, {"root", "entries"}),
)
#: The same for the entries of a report that is little more than one list.
_TELLING_ENTRIES = {"cases": {"id", "settings"}, "probes": {"version", "verdict"}}


def is_report(content: dict[str, Any]) -> bool:
    firsts = ((keys, content[name][:1]) for name, keys in _TELLING_ENTRIES.items() if type(content.get(name)) is list)
    has_entries = any(isinstance(entry, dict) and keys <= entry.keys() for keys, first in firsts for entry in first)
    return content.get("schema") == SCHEMA and (has_entries or any(keys <= content.keys() for keys in _TELLING_KEYS))


def to_json(**keys: Any) -> str:
    return json.dumps(hide_within(_finite({"schema": SCHEMA, **keys})), indent=2, allow_nan=False) + "\n"


def _finite(value: Any) -> Any:
    """Replace each number that is not finite with None, because JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
