"""The grid of trainer by mode."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from samestep.results import CaseResult, Status
from samestep.scenario.case import mode_label, trainer_label
from samestep.scenario.vocabulary import MODES

#: Worst first.
STATUSES: tuple[Status, ...] = ("failed", "xpassed", "error", "xfailed", "passed", "skipped")


@dataclass(frozen=True)
class Grid:
    trainers: list[str]
    modes: list[str]
    cells: dict[tuple[str, str], list[CaseResult]]


def make_grid(results: Sequence[CaseResult]) -> Grid:
    cells: dict[tuple[str, str], list[CaseResult]] = {}
    for result in results:
        settings = result.case.settings
        cells.setdefault((trainer_label(settings.trainer), mode_label(settings.parallelism)), []).append(result)
    used = [mode for _, mode in cells]
    return Grid(
        list(dict.fromkeys(trainer for trainer, _ in cells)),
        [mode for mode in dict.fromkeys([*MODES, *used]) if mode in used],
        cells,
    )


def tally(results: Sequence[CaseResult]) -> list[tuple[Status, int]]:
    counts = Counter(result.status for result in results)
    return [(status, counts[status]) for status in STATUSES if counts[status]]
