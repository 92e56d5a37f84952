"""Shrinking the schedule of a Trainer, be it that of transformers or of Lightning, and telling it where to resume."""

from __future__ import annotations

import inspect
import math
import numbers
import sys
from collections.abc import Callable, Sized
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from samestep.records import changes
from samestep.records.recording import Recording
from samestep.records.timeline import RESUMED_STEPS
from samestep.virtual.core.patching import after_import
from samestep.worker.compat import trainer_api
from samestep.worker.compat.loading_api import LIGHTNING_PACKAGES, OWN_LOOP_TOTALS, let_old_trainers_load_checkpoints
from samestep.worker.hooks import around
from samestep.worker.refusals import Unsupported
from samestep.worker.rehearsal import sizes
from samestep.worker.rehearsal.board import Board
from samestep.worker.rehearsal.cuts import Cuts


class Frameworks:
    """Every interval that the real run would reach fires right after the compared steps, and in the same order."""

    def __init__(
        self, board: Board, recording: Recording, steps: int, checkpoint: str, after_logging: Callable[[], None]
    ) -> None:
        """A resumed run has a `checkpoint`. `after_logging` is called when a Trainer has logged a step, or will not."""
        self.is_training = False
        self._board, self._recording, self._checkpoint, self._after_logging = (
            board,
            recording,
            checkpoint,
            after_logging,
        )
        self._steps, self._interval, self._epoch = steps, steps + 1, steps + 2 + RESUMED_STEPS
        self._real_steps, self._meets_epoch_end = math.inf, False
        self._cuts: Cuts | None = None
        self._shrinks = False
        self._most_steps = sys.maxsize

    def shrink(self, cuts: Cuts | None) -> None:
        """A replay has no `cuts`, since it is told its loaders' lengths."""
        self._cuts, self._shrinks = cuts, True

    def hurry(self) -> None:
        """Take only one step after the first save, and one after resuming from it. Steps at full size are slow."""
        self._interval, self._most_steps = self._steps, self._steps + 1

    def install(self) -> None:
        after_import("transformers.trainer", self._install_transformers)
        for package in LIGHTNING_PACKAGES:
            after_import(f"{package}.trainer.trainer", self._install_lightning)

    def _install_transformers(self, module: ModuleType) -> None:
        around(module.Trainer, "train", self._train)
        around(module.Trainer, "_inner_training_loop", self._loop)
        around(module.CallbackHandler, "on_train_begin", self._begin)
        around(module.CallbackHandler, "on_save", self._saved)
        around(module.CallbackHandler, "on_step_end", self._step_ended)
        around(module.CallbackHandler, "on_log", self._logged)
        around(module.Trainer, "create_optimizer", trainer_api.without_empty_groups)

    def _train(self, original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if self._board.is_waiting:
            return original(trainer, *args, **kwargs)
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
        checkpoint, self._checkpoint = self._checkpoint, ""
        if checkpoint and not Path(checkpoint).exists():
            raise Unsupported("the script removes its checkpoints as it starts")
        if checkpoint:
            self._board.write("checkpoint", text=checkpoint)
        return checkpoint or None

    def _are_real(self, checkpoints: list[Path]) -> bool:
        """A checkpoint from before the check has another size and another schedule."""
        if are_real := self._shrinks and any(map(self._board.is_from_before, checkpoints)):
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
        if self._board.is_waiting:
            return original(handler, settings, state, control)
        self.is_training = True
        if self._shrinks and (settings.logging_steps or 0) > self._steps:  # so that replays log the same step
            settings.logging_steps = state.logging_steps = self._steps
        self._recording.planned_steps = self._recording.planned_steps or state.max_steps
        real = state.max_steps if math.isinf(self._real_steps) else max(self._real_steps, state.max_steps)
        for name in ("eval_steps", "save_steps") if self._cuts else ():
            interval = getattr(settings, name, None) or 0
            if self._interval < (interval if interval >= 1 else interval * real) <= real:
                setattr(settings, name, self._interval)
                setattr(state, name, self._interval)
                changes.note(f"The Trainer logged, evaluated and saved every {self._interval} steps at the latest.")
        self._board.has_planned_end = True
        total = min(self._epoch + (1 + self._interval if self._meets_epoch_end else 0), self._most_steps)
        if self._cuts and state.max_steps > total:
            state.max_steps, settings.eval_delay = total, 0
            vars(settings).update({name: total for name in OWN_LOOP_TOTALS if getattr(settings, name, None)})
            changes.note(f"The Trainer ended after {total} steps.")
        return original(handler, settings, state, control)

    def _step_ended(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not (control := original(*args, **kwargs)).should_log:
            self._after_logging()
        return control

    def _logged(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        logs = args[4] if len(args) > 4 else kwargs["logs"]
        if 0 < self._board.step <= self._steps and trainer_api.is_about_training(logs):
            values = {name: float(value) for name, value in logs.items() if isinstance(value, numbers.Real)}
            self._board.write("logged", numbers=values)
        control = original(*args, **kwargs)
        self._after_logging()
        return control

    def _saved(self, original: Callable[..., Any], handler: Any, settings: Any, state: Any, control: Any) -> Any:
        if not getattr(settings, "save_only_model", False) and not self._board.is_waiting:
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
