"""A JSON Schema of scenario files, for editors. It knows each name's plain spelling; the loader takes more."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from samestep.scenario import vocabulary
from samestep.scenario.settings import ABOUT, Settings

Schema = dict[str, Any]

_TEXT: Schema = {"type": ["string", "number"]}
_ANY_TEXT: Schema = {"type": ["string", "number", "null"]}


def scenario_schema() -> Schema:
    settings = _settings()
    one = {name: {"$ref": f"#/definitions/{name}"} for name in settings}
    choices = _mapping({name: _described(_one_or_more(one[name]), name) for name in settings})
    expectation = _mapping(
        {
            "check": _names((*vocabulary.CHECKS, "crash", "timeout")),
            "reason": _TEXT,
            "signature": _ANY_TEXT,
            "match": _ANY_TEXT,
            "when": {"$ref": "#/definitions/choices"},
            "versions": _requirements(),
        }
    )
    own = {
        "name": _ANY_TEXT,
        "description": _ANY_TEXT,
        "coverage": _names(vocabulary.COVERAGES),
        "matrix": {"$ref": "#/definitions/choices"},
        "exclude": _one_or_more({"$ref": "#/definitions/choices"}),
        "include": _one_or_more({"$ref": "#/definitions/case"}),
        "expect": _one_or_more({"$ref": "#/definitions/expectation"}),
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "samestep scenario",
        **_mapping(own | one),
        "definitions": {
            **{name: _described(schema, name) for name, schema in settings.items()},
            "case": _mapping(one),
            "choices": choices,
            "expectation": {
                **expectation,
                "required": ["reason"],
                "anyOf": [{"required": ["check"]}, {"required": ["signature"]}],
            },
        },
    }


def _settings() -> dict[str, Schema]:
    """pydantic knows the numbers and their limits, but not the names that validators accept."""
    named = {
        **{name: _names(about.names, about.pattern) for name, about in ABOUT.items() if about.names},
        "checks": _one_or_more(_names(vocabulary.CHECKS)),
        "trainer_args": {"type": "object"},
        "params": {"type": "object"},
        "command": {"type": ["string", "array", "null"]},
        "env": {"type": "object"},
        "stack": _mapping({"packages": _requirements(), "as_of": {"type": "string", "pattern": r"^\d{4}-\d\d-\d\d$"}}),
    }
    defaults, derived = Settings().model_dump(mode="json"), Settings.model_json_schema()["properties"]
    return {name: {**named.get(name, _with_limits(derived[name])), "default": defaults[name]} for name in derived}


def _with_limits(derived: Schema) -> Schema:
    """pydantic keeps its own words for a limit that stands behind a validator."""
    words = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}
    schema = {words.get(key, key): value for key, value in derived.items() if key != "title"}
    return {**schema, "anyOf": list(map(_with_limits, schema["anyOf"]))} if "anyOf" in schema else schema


def _names(names: Collection[str], or_pattern: str | None = None) -> Schema:
    listed = {"enum": list(names)}
    return {"anyOf": [listed, {"type": "string", "pattern": or_pattern}]} if or_pattern else listed


def _requirements() -> Schema:
    return _one_or_more({"type": ["string", "object"]})


def _one_or_more(item: Schema) -> Schema:
    return {"anyOf": [item, {"type": "array", "items": item}]}


def _mapping(properties: dict[str, Schema]) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _described(schema: Schema, name: str) -> Schema:
    return {"description": ABOUT[name].description, **schema}
