"""Noting whether a Trainer or an Accelerator drives the loop, and what it was asked for."""

from __future__ import annotations

import os
import weakref
from typing import Any

from samestep.records.recording import Recording
from samestep.virtual.core.patching import after_import
from samestep.worker.compat import deepspeed_api, trainer_api
from samestep.worker.hooks import after
from samestep.worker.observe.roles import Roles


class Drivers:
    def __init__(self, recording: Recording, roles: Roles) -> None:
        #: The trainer that a script has named. Some have a loop of their own, and never say that they are training.
        self.named: Any = None
        self._recording, self._roles = recording, roles
        # By identity, since a trainer that is a dataclass has no hash.
        self._trainers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._accelerators: weakref.WeakSet[Any] = weakref.WeakSet()
        self._launched_wrapper = trainer_api.wrapper_in(os.environ)

    def install(self) -> None:
        def note_trainer(trainer: Any) -> None:
            self._trainers[id(trainer)] = trainer

        def note_sharing(_: object) -> None:
            self._recording.shares_batches_in_turn = True

        after_import("transformers.trainer", lambda m: after(m.Trainer, "__init__", note_trainer))
        after_import("accelerate.accelerator", lambda m: after(m.Accelerator, "backward", self._accelerators.add))
        module, name = deepspeed_api.BATCH_SHARER
        after_import(module, lambda m: after(getattr(m, name), "__init__", note_sharing))

    @property
    def trainer(self) -> Any:
        return self.named or self._training()

    def note_roles(self) -> None:
        """Call when training begins."""
        if trainer := self.trainer:
            self._roles.assign(trainer_api.models_by_role(trainer))
            self._roles.router_coefficient = getattr(trainer, "router_aux_loss_coef", None)

    def note_framework(self) -> None:
        """Call during a step. What a script has said in its config stands."""
        recording, intent = self._recording, self._recording.intent
        if recording.framework == "config":
            return
        if trainer := self._training():
            recording.framework, recording.accumulation = "trainer", trainer.args.gradient_accumulation_steps
            intent.precision = trainer_api.precision_of(trainer.args)
        elif accelerator := next(iter(self._accelerators), None):
            recording.framework, recording.accumulation = "accelerator", accelerator.gradient_accumulation_steps
        if recording.framework and recording.world_size > 1:
            intent.wrapper = (trainer and trainer_api.wrapper_of(trainer.args)) or self._launched_wrapper

    def _training(self) -> Any:
        return next((trainer for trainer in self._trainers.values() if getattr(trainer, "is_in_train", False)), None)
