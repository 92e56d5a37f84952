"""What samestep says while it works."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

#: `building` marks the start and the end of a stack's build, and `detail` is anything that a reader can do without.
#: A `phase` is no line of its own: it names the part of a long case to which the following lines belong.
Activity = Literal["building", "waiting", "downloading", "running", "searching", "detail", "phase"]


@dataclass(frozen=True)
class Progress:
    """One line about work that is under way. Listeners choose what to show by its `activity`."""

    activity: Activity
    text: str
    #: The phases that are to follow this one.
    remaining: tuple[str, ...] = ()


Notify = Callable[[Progress], None]


def ignore(progress: Progress) -> None:
    """The listener of a caller that shows no progress."""
