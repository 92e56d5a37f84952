"""Shrinking the schedule of a Trainer, be it that of transformers or of Lightning, and telling it where to resume."""

from __future__ import annotations

import inspect
import math
import sys
import time
from collections.abc import Callable, Sized
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from samestep.records import changes
from samestep.records.recording import Recording
from samestep.records.timeline import RESUMED_STEPS
from samestep.virtual.core.patching import after_import
from samestep.worker.command.rehearsal import sizes
from samestep.worker.command.rehearsal.board import Board
from samestep.worker.command.rehearsal.cuts import Cuts
from samestep.worker.compat.loading_api import LIGHTNING_PACKAGES, OWN_LOOP_TOTALS, let_old_trainers_load_checkpoints
from samestep.worker.hooks import around
from samestep.worker.refusals import Unsupported


class Frameworks:
    """Every interval that the real run would reach fires right after the compared steps, and in the same order."""

    def __init__(
        self, board: Board, cuts: Cuts | None, recording: Recording, steps: int, checkpoint: str | None
    ) -> None:
        """A replay has no `cuts`, since it is told its loaders' lengths. A resumed run has a `checkpoint`."""
        self._board, self._cuts, self._recording, self._checkpoint = board, cuts, recording, checkpoint
        self._interval, self._epoch = steps + 1, steps + 2 + RESUMED_STEPS
        self._real_steps, self._meets_epoch_end = math.inf, False
        self._started = time.time()

    def install(self) -> None:
        after_import("transformers.trainer", self._install_transformers)
        for package in LIGHTNING_PACKAGES:
            after_import(f"{package}.trainer.trainer", self._install_lightning)

    def _install_transformers(self, module: ModuleType) -> None:
        around(module.Trainer, "train", self._train)
        around(module.Trainer, "_inner_training_loop", self._loop)
        around(module.CallbackHandler, "on_train_begin", self._begin)
        around(module.CallbackHandler, "on_save", self._saved)

    def _train(self, original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(trainer, *args, **kwargs)
        given = call.arguments.get("resume_from_checkpoint")
        found = Path(trainer.args.output_dir).glob("checkpoint-*") if given is True else [Path(given)] if given else []
        if self._checkpoint:
            let_old_trainers_load_checkpoints()
        if self._checkpoint or self._are_real(list(found)):
            call.arguments["resume_from_checkpoint"] = self._take_checkpoint()
        return original(*call.args, **call.kwargs)

    def _take_checkpoint(self) -> str | None:
        """Only the first training resumes."""
        checkpoint, self._checkpoint = self._checkpoint, None
        if checkpoint and not Path(checkpoint).exists():
            raise Unsupported("the script removes its checkpoints as it starts")
        if checkpoint:
            self._board.write("checkpoint", text=checkpoint)
        return checkpoint

    def _are_real(self, checkpoints: list[Path]) -> bool:
        """A checkpoint from before the check has another size and another schedule."""
        if are_real := any(path.exists() and path.stat().st_mtime < self._started for path in checkpoints):
            changes.note("The Trainer began afresh, and not from the checkpoint that an earlier run had left.")
        return are_real

    def _loop(self, original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        make, settings = trainer.get_train_dataloader, trainer.args

        def make_and_plan() -> Any:
            loader, accumulation = make(), settings.gradient_accumulation_steps
            if self._cuts and isinstance(getattr(loader, "dataset", None), Sized):
                per_epoch = len(loader) / accumulation * sizes.rows_per_kept_row
                self._real_steps = (
                    settings.max_steps if settings.max_steps > 0 else per_epoch * settings.num_train_epochs
                )
                self._meets_epoch_end = self._real_steps >= per_epoch
                if self._meets_epoch_end:  # a ragged end that the real run never meets must not fail this one
                    self._cuts.plan_epochs(loader, accumulation, self._epoch)
            return loader

        with mock.patch.object(trainer, "get_train_dataloader", make_and_plan):
            return original(trainer, *args, **kwargs)

    def _begin(self, original: Callable[..., Any], handler: Any, settings: Any, state: Any, control: Any) -> Any:
        """The scheduler has been made by now, so it keeps its own total."""
        self._recording.planned_steps = self._recording.planned_steps or state.max_steps
        real = state.max_steps if math.isinf(self._real_steps) else max(self._real_steps, state.max_steps)
        for name in ("logging_steps", "eval_steps", "save_steps") if self._cuts else ():
            interval = getattr(settings, name, None) or 0
            if self._interval < (interval if interval >= 1 else interval * real) <= real:
                setattr(settings, name, self._interval)
                setattr(state, name, self._interval)
                changes.note(f"The Trainer logged, evaluated and saved every {self._interval} steps at the latest.")
        self._board.has_planned_end = True
        total = self._epoch + (1 + self._interval if self._meets_epoch_end else 0)
        if self._cuts and state.max_steps > total:
            state.max_steps, settings.eval_delay = total, 0
            vars(settings).update({name: total for name in OWN_LOOP_TOTALS if getattr(settings, name, None)})
            changes.note(f"The Trainer ended after {total} steps.")
        return original(handler, settings, state, control)

    def _saved(self, original: Callable[..., Any], handler: Any, settings: Any, state: Any, control: Any) -> Any:
        if not getattr(settings, "save_only_model", False):
            path = Path(settings.output_dir, f"checkpoint-{state.global_step}")
            self._board.write("checkpoint", text=str(path.absolute()))
        return original(handler, settings, state, control)

    def _install_lightning(self, module: ModuleType) -> None:
        loops = sys.modules[module._FitLoop.__module__]
        around(module.Trainer, "fit", self._fit)
        around(module.Trainer, "save_checkpoint", self._save_checkpoint)
        around(loops, "_process_dataloader", self._process_loader)

    def _fit(self, original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        call, loop = inspect.signature(original).bind(trainer, *args, **kwargs), trainer.fit_loop
        given = call.arguments.get("ckpt_path")
        if self._checkpoint or (given and (given == "last" or self._are_real([Path(given)]))):
            call.arguments["ckpt_path"] = self._take_checkpoint()
        if isinstance(trainer.val_check_interval, int):
            trainer.val_check_interval = min(
                trainer.val_check_interval, self._interval * trainer.accumulate_grad_batches
            )
        trainer.check_val_every_n_epoch = trainer.check_val_every_n_epoch and 1
        trainer.log_every_n_steps = min(trainer.log_every_n_steps, self._interval)
        for callback in trainer.checkpoint_callbacks:
            for name, most in (("_every_n_train_steps", self._interval), ("_every_n_epochs", 1)):
                setattr(callback, name, min(getattr(callback, name, 0) or 0, most))
        self._real_steps = trainer.max_steps if trainer.max_steps > 0 else math.inf
        self._board.has_planned_end = True
        changes.note("Lightning's Trainer validated and saved after a few steps, and ended in its second epoch.")

        def end_in_time(_: object) -> None:
            """The totals stay as they are, since schedules are computed from them."""
            is_over = loop.epoch_progress.current.processed >= 2 or trainer.global_step >= 3 * self._epoch
            if is_over and self._board.step > RESUMED_STEPS + self._interval:
                trainer.should_stop, loop.min_epochs, loop.epoch_loop.min_steps = True, None, None

        for each in (loop, loop.epoch_loop):
            around(each, "on_advance_end", lambda original, *args: end_in_time(original(*args)))
        return original(*call.args, **call.kwargs)

    def _process_loader(self, original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        loader, accumulation = original(trainer, *args, **kwargs), trainer.accumulate_grad_batches
        is_sized = isinstance(loader, Sized) and isinstance(getattr(loader, "dataset", None), Sized)
        is_whole = isinstance(trainer.limit_train_batches, float) and trainer.limit_train_batches == 1
        if self._cuts and is_sized and is_whole and self._real_steps * accumulation >= len(loader):
            self._cuts.plan_epochs(loader, accumulation, self._epoch)
        return loader

    def _save_checkpoint(self, original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(trainer, *args, **kwargs).arguments
        result = original(trainer, *args, **kwargs)
        # Lightning says itself that a loader without state starts over in the middle of an epoch.
        if not given.get("weights_only") and trainer.fit_loop.epoch_loop.batch_progress.is_last_batch:
            self._board.write("checkpoint", text=str(Path(given["filepath"]).absolute()))
        return result
