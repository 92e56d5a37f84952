"""Differences between releases, one module per library. They are told apart by feature, not by version number."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any


def accepts(function: Callable[..., Any], parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters


def construct(kind: Any, arguments: dict[str, Any], renames: dict[str, str]) -> Any:
    """Call a constructor with arguments under today's names, using the former name where it knows only that."""
    former = {
        name: old for name, old in renames.items() if not accepts(kind.__init__, name) and accepts(kind.__init__, old)
    }
    return kind(**{former.get(name, name): value for name, value in arguments.items()})
