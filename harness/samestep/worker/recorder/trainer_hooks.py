"""Hooking the recorder up to a transformers Trainer or a subclass of it."""

from __future__ import annotations

from typing import Any

import transformers

from samestep.records.job import UNREACHED_NORM
from samestep.worker.compat import accelerate_api, trl_api
from samestep.worker.recorder.recorder import Recorder


class TrainerHooks(transformers.TrainerCallback):  # type: ignore[misc]
    """Tells the recorder of a Trainer's losses, clipping, steps and logs."""

    def __init__(self, trainer: Any, recorder: Recorder) -> None:
        self._trainer = trainer
        self._recorder = recorder
        self._in_training_step = False
        accelerator = trainer.accelerator
        self._training_step, trainer.training_step = trainer.training_step, self._observe_training_step
        self._backward, accelerator.backward = accelerator.backward, self._observe_backward
        self._clip, accelerator.clip_grad_norm_ = accelerator.clip_grad_norm_, self._observe_clip
        if hasattr(trainer, "_clip_grad_norm"):  # it passes accelerate by where gradients lie on several meshes
            self._own_clip, trainer._clip_grad_norm = trainer._clip_grad_norm, self._observe_own_clip

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        self._recorder.router_coefficient = getattr(trainer, "router_aux_loss_coef", None)
        self._recorder.begin(getattr(trainer, "model_wrapped", trainer.model), **trl_api.models_by_role(trainer))

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._recorder.end_step()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **kwargs: Any) -> None:
        self._recorder.add_metrics(state.global_step, logs)

    def _observe_training_step(self, *args: Any, **kwargs: Any) -> Any:
        self._in_training_step = True
        loss = self._training_step(*args, **kwargs)
        self._in_training_step = False
        self._recorder.add_loss(loss)  # what the Trainer logs, before it rounds
        return loss

    def _observe_backward(self, loss: Any, **kwargs: Any) -> Any:
        accelerator = self._trainer.accelerator
        share = loss / accelerator.gradient_accumulation_steps
        if not self._in_training_step:  # a trainer with a loop of its own
            self._recorder.add_loss(share)
        self._recorder.add_local_gradient(share, accelerate_api.loss_scale(accelerator))
        return self._backward(loss, **kwargs)

    def _observe_own_clip(self, *args: Any, **kwargs: Any) -> Any:
        return self._noted(self._trainer.args.max_grad_norm, self._own_clip(*args, **kwargs))

    def _observe_clip(self, parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
        return self._noted(max_norm, self._clip(parameters, max_norm, *args, **kwargs))

    def _noted(self, max_norm: float, norm: Any) -> Any:
        if max_norm < UNREACHED_NORM:
            self._recorder.clips_to(max_norm)
            self._recorder.add_unclipped_norm(norm)
        return norm
