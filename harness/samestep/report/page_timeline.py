"""The timeline of a rehearsal on the page: time runs down, and each rank has a column."""

from __future__ import annotations

from collections.abc import Sequence

from samestep.engine.stretches import Moment, Stretch
from samestep.report.page_run import counted
from samestep.report.table import steps_in_words

_WORDS = {
    "epoch_end": "last batch of the first epoch",
    "evaluation": "first evaluation",
    "more_files": "and further files",
    "waits": "waits in",
    "absent": "never joins that collective",
    "hangs": "is still running",
    "crashes": "crashes:",
    "stopped": "is stopped, since the time is up",
    "exit": "exits",
}
#: More ranks than this share a column where they did the same.
_MOST_COLUMNS = 4


def columns(stretches: Sequence[Stretch]) -> list[tuple[str, int]]:
    """Return each column's heading, and the rank that it shows."""
    ranks = range(min(len(stretch.moments) for stretch in stretches))
    alike: dict[object, list[int]] = {}
    for rank in ranks:
        course = tuple(tuple(stretch.moments[rank]) for stretch in stretches)
        alike.setdefault(course if len(ranks) > _MOST_COLUMNS else rank, []).append(rank)
    return [(f"rank{'s' if own[1:] else ''} {', '.join(map(str, own))}", own[0]) for own in alike.values()]


def words(moment: Moment) -> str:
    return steps_in_words(moment.steps) if moment.steps else _WORDS.get(moment.kind, moment.kind)


def border(stretch: Stretch) -> str:
    """What the ranks passed together on their way into a stretch."""
    others = f", the last of {stretch.collectives} collectives" if stretch.collectives > 1 else ""
    left_out = f"{counted(stretch.left_out, 'row')} left out; " if stretch.left_out else ""
    return f"{left_out}{stretch.collective}{others}"
