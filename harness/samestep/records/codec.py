"""Records to JSON and back."""

from __future__ import annotations

import dataclasses
import functools
import json
import types
import typing
from pathlib import Path
from typing import Any, TypeVar

Record = TypeVar("Record")


def dumps(record: Any) -> str:
    return json.dumps(record, default=lambda one: {name: getattr(one, name) for name in one.__dataclass_fields__})


def loads(kind: type[Record], text: str) -> Record:
    return typing.cast(Record, _decode(kind, json.loads(text)))


def write(path: Path, record: Any) -> None:
    """Replace the file in one move, so that a reader never sees half a record."""
    partial = path.with_name(path.name + ".partial")
    partial.write_text(dumps(record), encoding="utf-8")
    partial.replace(path)


def read(kind: type[Record], path: Path) -> Record:
    return loads(kind, path.read_text(encoding="utf-8"))


@functools.cache
def _field_types(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def _decode(kind: Any, value: Any) -> Any:
    if value is None:
        return None
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = _field_types(kind)
        return kind(**{name: _decode(fields[name], item) for name, item in value.items()})
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        # Records hold no unions but `X | None`, and those of records that their fields tell apart.
        records = (member for member in members if hasattr(member, "__dataclass_fields__"))
        return _decode(next((one for one in records if value.keys() == _field_types(one).keys()), members[0]), value)
    if origin is tuple and Ellipsis not in members:
        return tuple(map(_decode, members, value))
    if origin in (list, tuple):
        return origin(_decode(members[0], item) for item in value)
    if origin is dict:
        return {key: _decode(members[1], item) for key, item in value.items()}
    return value
