"""The grid of trainer by mode, and the tally of statuses, for live and for stored results."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from samestep.engine.results import Status
from samestep.records.layout import MODES
from samestep.scenario.case import command_label, mode_label, trainer_label

#: Every status, the worst first.
STATUSES: tuple[Status, ...] = ("failed", "xpassed", "error", "inconclusive", "xfailed", "passed", "skipped")


@dataclass(frozen=True)
class Grid:
    """Cases arranged in a table of trainers by modes."""

    trainers: list[str]
    modes: list[str]
    #: By trainer and mode, the indexes of the cases.
    cells: dict[tuple[str, str], list[int]]


def make_grid(cases: Iterable[Mapping[str, Any]]) -> Grid:
    """The grid of cases with these settings. A command has its script as its row, and its GPUs as its column."""
    cells: dict[tuple[str, str], list[int]] = {}
    for index, settings in enumerate(cases):
        if (words := settings.get("command")) and isinstance(words, list | tuple):
            cell = f"{settings.get('gpus', '?')} GPUs", command_label(list(map(str, words)))
        else:
            cell = trainer_label(str(settings.get("trainer", "?"))), mode_label(str(settings.get("parallelism", "?")))
        cells.setdefault(cell, []).append(index)
    used = dict.fromkeys(mode for _, mode in cells)
    modes = [mode for mode in dict.fromkeys([*MODES, *used]) if mode in used]
    return Grid(list(dict.fromkeys(trainer for trainer, _ in cells)), modes, cells)


def tally(statuses: Iterable[Status]) -> list[tuple[Status, int]]:
    counts = Counter(statuses)
    return [(status, counts[status]) for status in STATUSES if counts[status]]
