"""Searching a matrix for a point that meets some conditions, without listing all its points."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from samestep.scenario.settings import Settings

#: For some or all axes, the position of a value. Positions, because values such as `stack` cannot be hashed.
Row = dict[str, int]
#: A test of a point as it was written, and with its implications.
Condition = Callable[[Settings, Settings], bool]

_read: ContextVar[list[str]] = ContextVar("read")


class _Watched(Settings):
    """Settings that note which of them are read, so that nobody has to list what a condition depends on."""

    def __getattribute__(self, name: str) -> Any:
        _read.get([]).append(name)
        return super().__getattribute__(name)


class Points:
    """The points of a matrix: its fixed settings with one value from each axis."""

    def __init__(self, fixed: Settings, axes: dict[str, list[Any]]) -> None:
        self.axes = axes
        self._fixed = _Watched.model_construct(fixed.model_fields_set, **vars(fixed))

    def values(self, row: Row) -> dict[str, Any]:
        return {name: values[row[name]] for name, values in self.axes.items() if name in row}

    def at(self, row: Row) -> Settings:
        return self._fixed.model_copy(update=self.values(row))

    def find(self, given: Row, conditions: Sequence[Condition]) -> Row | None:
        """Complete `given` to a row that meets the conditions. Only axes that a failing one has read are varied."""
        row = dict.fromkeys(self.axes, 0) | given
        causes = [read for condition in conditions if (read := self._read_if_failing(condition, row)) is not None]
        if not causes:
            return row
        for name in min(([name for name in read if name not in given] for read in causes), key=len)[:1]:
            for position in range(len(self.axes[name])):
                if found := self.find({**given, name: position}, conditions):
                    return found
        return None

    def _read_if_failing(self, condition: Condition, row: Row) -> list[str] | None:
        written, read = self.at(row), list[str]()
        token = _read.set(read)
        try:
            holds = condition(written, written.with_implications())
        finally:
            _read.reset(token)
        # The latest first: what a condition read last is the likeliest reason for its answer.
        return None if holds else [name for name in dict.fromkeys(reversed(read)) if name in self.axes]
