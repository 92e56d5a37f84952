"""A YAML file as plain data that remembers where each value stood."""

from __future__ import annotations

import codecs
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from samestep.errors import UsageError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
#: The most values in a file. They are counted with aliases expanded, which also limits what aliases can cost.
MAX_VALUES = 100_000

#: The keys and list indices that lead to a value.
Route = tuple[str | int, ...]

_TAG = "tag:yaml.org,2002:"


class WrittenFloat(float):
    """A number with its spelling, because the version 4.50 is not 4.5."""

    text: str


@dataclass
class Document:
    """The data of one file, with the line of each value for error messages."""

    path: Path
    data: Any = None
    lines: dict[Route, int] = field(default_factory=dict)

    def at(self, *route: str) -> Any:
        """Return the value under these keys, or None if there is none."""
        value = self.data
        for key in route:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def error(self, route: Route, message: str) -> UsageError:
        while route and route not in self.lines:
            route = route[:-1]
        return UsageError(f"{self.path}:{self.lines.get(route, 1)}: {message}")


def read_document(path: Path) -> Document:
    document, text = Document(path), read_text(path)
    if path.suffix.lower() == ".json" and (
        comment := re.search(r'^(?:[^"\n]|"(?:[^"\\\n]|\\.)*")*?/[/*]', text, re.MULTILINE)
    ):
        line = text.count("\n", 0, comment.start()) + 1
        raise UsageError(f"{path}:{line}: JSON has no comments; remove this one")
    yaml = YAML(typ="safe", pure=True)
    try:
        root = yaml.compose(text)
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        hint = "; the file has a non-breaking space where a plain one may be meant" if "\xa0" in text else ""
        raise UsageError(f"{path}:{mark.line + 1 if mark else 1}: not valid YAML: {error.problem}{hint}") from None
    except YAMLError as error:
        raise UsageError(f"{path}:1: not valid YAML: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise UsageError(f"{path}:1: nested more than {MAX_DEPTH} levels deep") from None
    if root is not None:
        document.data = _Reader(document, yaml).value(root, ())
    return document


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}") from None
    if len(content) > limit:
        raise UsageError(f"{path}: larger than the limit of {limit // 1024} KiB")
    encoding = _encoding(content)
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}:{line}: not UTF-8 or UTF-16 text; save the file as UTF-8") from None


def _encoding(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # Without a mark, the first character tells: it is ASCII, so half of it is zero in UTF-16.
    if content[:1] == b"\0":
        return "utf-16-be"
    return "utf-16-le" if content[1:2] == b"\0" else "utf-8-sig"


class _Reader:
    def __init__(self, document: Document, yaml: YAML) -> None:
        self._document = document
        self._constructor = yaml.constructor
        self._values = 0

    def value(self, node: Node, route: Route, depth: int = 0) -> Any:
        self._values += 1
        self._document.lines.setdefault(route, node.start_mark.line + 1)
        if depth > MAX_DEPTH:
            raise self._error(node, f"nested more than {MAX_DEPTH} levels deep")
        if self._values > MAX_VALUES:
            raise self._error(node, f"more than {MAX_VALUES:,} values once aliases are expanded")
        if isinstance(node, MappingNode):
            return self._mapping(node, route, depth + 1)
        if isinstance(node, SequenceNode):
            return [self.value(item, (*route, index), depth + 1) for index, item in enumerate(node.value)]
        return self._scalar(node)

    def _mapping(self, node: MappingNode, route: Route, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: list[Node] = []
        for key, item in node.value:
            if not isinstance(key, ScalarNode):
                raise self._error(key, "a key must be plain text")
            if key.tag == _TAG + "merge":
                merged += item.value if isinstance(item, SequenceNode) else [item]
                continue
            place = (*route, key.value)
            if key.value in own:
                raise self._error(key, f"{key.value!r} is given twice, first on line {self._document.lines[place]}")
            self._document.lines.setdefault(place, key.start_mark.line + 1)
            own[key.value] = self.value(item, place, depth)
        for source in merged:
            if not isinstance(source, MappingNode):
                raise self._error(source, "only a mapping can be merged with <<")
            own = {**self.value(source, route, depth), **own}
        return own

    def _scalar(self, node: Node) -> Any:
        tag = str(node.tag).removeprefix(_TAG)
        if tag in ("str", "timestamp", "value"):
            return node.value
        if tag not in ("null", "bool", "int", "float"):
            raise self._error(node, f"the tag {node.tag} is not supported; quote the value")
        try:
            value = self._constructor.construct_object(node)
        except (ValueError, KeyError, IndexError):
            raise self._error(node, f"{node.value[:40]!r} is not a valid {tag}") from None
        if tag == "float":
            value = WrittenFloat(value)
            value.text = node.value
        return value

    def _error(self, node: Node, message: str) -> UsageError:
        return UsageError(f"{self._document.path}:{node.start_mark.line + 1}: {message}")
