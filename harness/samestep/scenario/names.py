"""Matching what a user typed to a known name."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection

from samestep.scenario.vocabulary import SYNONYMS


def _bare(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


def known_name(typed: str, names: Collection[str]) -> str | None:
    """Return the one of `names` that was typed, ignoring letter case and separators."""
    if typed in names:
        return typed
    bare = _bare(typed)
    bare = SYNONYMS.get(bare, bare)
    return next((name for name in names if _bare(name) == bare), None)


def nearest_name(typed: str, names: Collection[str], cutoff: float = 0.5) -> str | None:
    return next(iter(difflib.get_close_matches(typed.lower(), list(names), n=1, cutoff=cutoff)), None)


def unknown_name(what: str, typed: object, names: Collection[str]) -> str:
    nearest = nearest_name(str(typed), names)
    hint = f"did you mean {nearest!r}? " if nearest else ""
    return f"unknown {what} {typed!r}; {hint}(valid: {', '.join(names)})"
