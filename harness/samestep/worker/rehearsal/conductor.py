"""Following one process through its whole run, and deciding when it is cut short and when it is stopped."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any

import torch

from samestep.records.recording import Recording
from samestep.records.timeline import RESUMED_STEPS, Digests, Rehearsal, Update
from samestep.virtual.core import hollow
from samestep.worker.observe import rows
from samestep.worker.observe.iterations import Iteration
from samestep.worker.observe.steps import Steps
from samestep.worker.refusals import own_work
from samestep.worker.rehearsal import hints, snapshots
from samestep.worker.rehearsal.board import Board
from samestep.worker.rehearsal.cuts import Cuts
from samestep.worker.rehearsal.evaluation import FirstEvaluation
from samestep.worker.rehearsal.files import Files
from samestep.worker.rehearsal.saves import Saves

#: After the compared steps, a loop runs on as it is for the first time, and with its epochs cut until the second.
_UNHURRIED_SECONDS, _LEAST_SECONDS = 4.0, 20.0
#: Slow steps get time for this many more.
_LEAST_STEPS, _LEAST_HOLLOW_STEPS = 20, 8
#: A run whose end is near for certain gets this many times as long.
_FOR_A_PLANNED_END = 4
_MOST_SNAPSHOTS, _MOST_UPDATES, _MOST_WEIGHTS = 4, 5000, 40


class Conductor:
    def __init__(
        self,
        board: Board,
        cuts: Cuts,
        files: Files,
        evaluation: FirstEvaluation,
        steps: Steps,
        recording: Recording,
        stop: Callable[[], None],
    ) -> None:
        self._board, self._cuts, self._files, self._steps, self._stop = board, cuts, files, steps, stop
        self._recording, self.saves = recording, Saves(board, files, steps.models)
        self._evaluation = evaluation
        self._rows: list[int] = []
        self._losses: list[float] = []
        self._began = self._hurries_at = self._stops_at = math.inf
        self._has_backward, self._rehearsal = False, Rehearsal()
        self._snapshots, self._last_save, self._batches_per_step = 0, -math.inf, 1
        self._written: set[int] = set()

    def install(self, rehearsal: Rehearsal) -> None:
        self._rehearsal = rehearsal
        self._evaluation.install()
        self._steps.loaders.on_start = self._start_iteration
        self._files.install()
        self.saves.install()
        hints.watch_options()
        self._steps.passes.on_pass = self._before_pass
        self._steps.on_backward, self._steps.on_update = self._after_loss, self._after_update
        self._steps.loaders.on_exhausted = lambda each: (
            self._board.write_once("epoch_end") if each.is_trained_on else None
        )

    def go_on(self, *, cuts: bool) -> float:
        """Call when the compared steps are over. Returns the seconds that the rest may take."""
        now, steps = time.monotonic(), max(self._board.step, 1)
        least = _LEAST_HOLLOW_STEPS if hollow.is_on else _LEAST_STEPS
        seconds = max(_LEAST_SECONDS, (now - min(self._began, now)) / steps * least)
        seconds *= _FOR_A_PLANNED_END if self._board.has_planned_end else 1
        seconds = math.inf if self._rehearsal.is_short else seconds
        self._hurries_at, self._stops_at = now + _UNHURRIED_SECONDS if cuts else math.inf, now + seconds
        self._cuts.cuts_evaluations = cuts
        self._batches_per_step = max(self._steps.loaders.batches_in(steps), 1)
        return seconds

    def end(self) -> None:
        self._evaluation.end()
        self._write_weights(self._board.step, self.saves.latest)

    def _start_iteration(self, iteration: Iteration) -> None:
        self._cuts.start(iteration)
        self._evaluation.start(iteration)

    @own_work("follow a forward pass")
    def _before_pass(self, module: Any) -> None:
        if time.monotonic() > self._stops_at + _LEAST_SECONDS / 2 and not torch.is_grad_enabled():
            self._time_is_up()  # a long evaluation has no steps to stop at
        untrained = self._steps.loaders.untrained
        self._evaluation.note_pass(untrained, is_evaluating=untrained is not None and not torch.is_grad_enabled())
        if self._rehearsal.evaluation and self._evaluation.is_over:
            self._stop()
        if not torch.is_grad_enabled():
            is_sampling = self._recording.samples or self._steps.passes.rows is not None or not self._board.step
            if untrained or not (module.training or is_sampling or _is_frozen(module)):
                self._board.write_once("evaluation")
        elif not self._board.step and not self._has_backward and not _is_frozen(module):
            self._began, self.saves.latest = time.monotonic(), self.saves.digests()

    @own_work("record a loss")
    def _after_loss(self, loss: Any) -> None:
        self._has_backward = True
        # A trainer may shuffle the rows within a batch, as GRPO does.
        self._rows.append(rows.fingerprint(sorted(self._steps.passes.rows or [])))
        if type(loss) is torch.Tensor and loss.numel() == 1:
            self._losses.append(float(loss.detach()))

    @own_work("follow a step")
    def _after_update(self) -> None:
        board, before = self._board, self.saves.latest
        if not self._has_backward:  # a further optimizer has its part in the same step
            self.saves.latest = self.saves.digests() if board.step else before
            return
        self.saves.latest = self.saves.digests()
        if board.step <= _MOST_UPDATES:
            with self._files.unseen():
                follows_save = self._snapshots < _MOST_SNAPSHOTS and board.agreed(f"saved-{board.step - 1}")
            is_due = board.step == 1 if self._rehearsal.resumption else follows_save
            rates, frozen = self._steps.models.learning_rates(), self.saves.frozen_digests() if is_due else {}
            board.write("update", update=Update(self._rows, self._losses, rates, frozen))
        self._rows, self._losses, self._has_backward = [], [], False
        if self._rehearsal.has_errand and board.step == 1:
            self.go_on(cuts=not self._rehearsal.is_short)
        with self._files.unseen():
            self._after_saving(board.step - 1, before)
            self._keep_time()

    def _after_saving(self, step: int, weights: Digests) -> None:
        """By the end of the next step every rank knows of a save, and the rank that saved has finished."""
        was_saved = self._board.agreed(f"saved-{step}")
        self._last_save = step if was_saved else self._last_save
        if self._rehearsal.resumption or not step or step <= self._last_save + RESUMED_STEPS:
            self._write_weights(step, weights)
        is_midway = any(each.cut and not self._cuts.is_planned(each) for each in self._steps.loaders.begun_before(step))
        if (
            was_saved
            and self._snapshots < _MOST_SNAPSHOTS
            and not (self._rehearsal.resumption or self._rehearsal.has_errand or is_midway)
        ):
            self.saves.finish_writing()
            is_taken = self._board.is_first_stage and snapshots.take(self._board, step, self._recording.world_size)
            self._snapshots += 1 if is_taken else _MOST_SNAPSHOTS

    def _write_weights(self, step: int, weights: Digests) -> None:
        if step not in self._written and (len(self._written) < _MOST_WEIGHTS or step == self._board.step):
            self._written.add(step)
            self._board.write("weights", step=step, weights=weights)

    def _keep_time(self) -> None:
        board, now, loaders = self._board, time.monotonic(), self._steps.loaders
        if self._rehearsal.resumption:
            return self._stop() if board.step > RESUMED_STEPS else None
        if self._cuts.cuts_evaluations and loaders.trained_on:
            self._cuts.hurry(loaders.trained_on[-1], self._batches_per_step, is_due=now > self._hurries_at)
        # Another rank may be a step ahead, and all must stop after the same one.
        last = board.propose("last-step", board.step + 2) if now > self._stops_at else board.agreed("last-step")
        if last and board.step >= last:
            self._time_is_up()
        return None

    def _time_is_up(self) -> None:
        self._board.write("stopped", text=hints.distant_settings(self._board.step, len(self._steps.loaders.trained_on)))
        self._stop()


def _is_frozen(module: Any) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())
