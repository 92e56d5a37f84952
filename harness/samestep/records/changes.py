"""What samestep has altered in this process. Each sentence ends up under `changed` in the result."""

from __future__ import annotations

from collections.abc import Callable

#: The sentences so far, each once. A forked rank inherits those of its fork server.
noted: list[str] = []
#: Each listener is told of every new sentence.
listeners: list[Callable[[str], None]] = []


def note(sentence: str) -> None:
    """Say, in one whole sentence, how this run differs from what the user and the libraries chose."""
    if sentence not in noted:
        noted.append(sentence)
        for listener in listeners:
            listener(sentence)
