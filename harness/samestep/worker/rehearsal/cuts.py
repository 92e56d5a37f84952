"""Leaving out the middle of long epochs and evaluations. Their ends stay as ragged as they are."""

from __future__ import annotations

import collections
import math
import weakref
import zlib
from typing import Any

from samestep.records import changes
from samestep.virtual.core import hollow, sites
from samestep.worker.observe.iterations import Cut, Iteration, innermost_sampler, is_indexed
from samestep.worker.observe.loaders import Loaders
from samestep.worker.rehearsal.board import Board

#: An evaluation of up to this many batches stays whole. A longer one keeps a few at each end.
_SHORT_EVALUATION, _KEPT_AT_EACH_END = 24, 2


class Cuts:
    """All ranks leave out the same number of batches, so each keeps its surplus over the others."""

    def __init__(self, board: Board, loaders: Loaders) -> None:
        #: Set once the compared steps are over.
        self.cuts_evaluations = False
        self._board, self._loaders = board, loaders
        #: By batch sampler, the number of batches that a planned epoch leaves out, and the number that follow those.
        self._planned: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()
        self._counts: collections.Counter[str] = collections.Counter()
        loaders.on_start, loaders.left_out = self.start, self._left_out

    def plan_epochs(self, loader: Any, accumulation: int, steps: int) -> None:
        """Shorten a loader to some whole steps and its remainder, before a framework reads its length."""
        base = getattr(loader, "base_dataloader", loader)
        if not is_indexed(base) or (sampler := innermost_sampler(base)) in self._planned:
            return
        per_step = accumulation * round(len(base) / max(len(loader), 1) or 1)
        skipped = self._agree("plan", (len(base) // per_step - steps) * per_step)
        if 0 < skipped < len(base):
            self._planned[sampler] = skipped, per_step + len(base) % per_step
            changes.note("Each epoch was cut to a few steps at its start, and its last batches.")

    def is_planned(self, iteration: Iteration) -> bool:
        return iteration.base is not None and bool(self._left_out(iteration.base))

    def hurry(self, iteration: Iteration, per_step: int, *, is_due: bool) -> None:
        """Cut the epoch of a loop that a script runs by itself. The first rank for which that `is_due` says where."""
        if iteration.cut or iteration.base is None or not iteration.is_in_for_loop or self.is_planned(iteration):
            return
        name = f"hurry-{self._loaders.trained_on.index(iteration)}"
        if not (cut := self._board.agreed(name)) and is_due:
            per_step *= iteration.batches_per_delivery
            # Another rank may be a step ahead, and may learn of this a step later.
            at = math.ceil((iteration.position + 2) / per_step + 3) * per_step
            rest = len(iteration.base) - at - 2 * per_step if is_indexed(iteration.base) else None
            cut = self._board.propose(name, [at, rest and max(rest, 0) // per_step * per_step])
        if cut and cut[1] != 0:
            iteration.cut = Cut(*cut)
            self._board.write_once("cut")
            self._board.write_once("hurried")
            changes.note("Once the run had taken long, each epoch was cut short.")

    def _left_out(self, loader: Any) -> int:
        return self._planned.get(innermost_sampler(loader), (0, 0))[0] if self._planned and is_indexed(loader) else 0

    def start(self, iteration: Iteration) -> None:
        loader = iteration.base
        if not is_indexed(loader):
            return
        if plan := self._planned.get(innermost_sampler(loader)):
            # Counted from the end, since a resumed epoch lacks its first batches.
            iteration.cut = Cut(max(len(loader._index_sampler) - sum(plan), 0), plan[0])
        elif self.cuts_evaluations and not self._loaders.trains_like(iteration):
            unit = iteration.batches_per_delivery
            batches, line = len(loader._index_sampler) // unit, sites.site_location(iteration.chain[-1])
            short = 2 * _KEPT_AT_EACH_END if hollow.is_on else _SHORT_EVALUATION
            wish = (batches - 2 * _KEPT_AT_EACH_END) * unit if batches > short else 0
            skipped = self._agree(f"{zlib.crc32(line.encode())}-{len(loader.dataset)}", wish)
            if 0 < skipped < batches * unit:
                iteration.cut = Cut(_KEPT_AT_EACH_END * unit, skipped)
                self._board.write_once("cut")
                changes.note("Each long evaluation was cut to its first and its last batches.")

    def _agree(self, name: str, skipped: int) -> int:
        self._counts[name] += 1
        return int(self._board.propose(f"{name}-{self._counts[name]}", skipped))
