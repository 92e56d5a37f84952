"""The tokens of made-up rows, by which a row is recognised when it reaches the model."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

#: Special tokens differ between releases and collators. The made-up words follow them.
PAD, BOS, EOS, UNKNOWN, FIRST_WORD = range(5)


def row_mark(tokens: Iterable[int]) -> str:
    """Return a row's first three words, which stay the same whatever a trainer adds to it."""
    return " ".join(itertools.islice((str(token) for token in tokens if token >= FIRST_WORD), 3))
