"""The hooks through which torch, accelerate and DeepSpeed tell `Steps` of each backward pass, clipping and update."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from samestep.records.recording import Recording
from samestep.virtual.core import patching
from samestep.worker.hooks import after, around
from samestep.worker.observe.gradients import euclidean_limit, named_like
from samestep.worker.observe.steps import Steps


class StepHooks:
    def __init__(self, steps: Steps, recording: Recording) -> None:
        self._steps, self._passes, self._recording = steps, steps.passes, recording

    def install(self) -> None:
        around(torch.autograd, "backward", self._backward)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(lambda optimizer, *_: self._steps.end_update(optimizer))
        for owner in (torch.nn.utils, torch.nn.utils.clip_grad):
            for name in ("clip_grad_norm_", "clip_grads_with_norm_", "clip_grad_value_"):
                around(owner, name, self._clip, if_present=name == "clip_grads_with_norm_")
        around(torch.optim.lr_scheduler.LRScheduler, "step", self._step_scheduler)
        around(torch.amp.GradScaler, "scale", self._scale_loss)
        after(torch.amp.GradScaler, "update", lambda _: self._steps.forget_skipped_step())
        patching.after_import("torch.distributed.fsdp", self._install_fsdp)
        patching.after_import("deepspeed.runtime.engine", self._install_deepspeed)
        patching.after_import(
            "accelerate.scheduler", lambda m: around(m.AcceleratedScheduler, "step", self._step_prepared_scheduler)
        )

    def _backward(self, original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        with self._passes.inside("backward") as is_outermost:
            if is_outermost:
                tensors = self._steps.begin_backward(tensors, 1 / self._steps.loss_scale)
            result = original(tensors, *args, **kwargs)
        if is_outermost:
            self._steps.end_backward()
        return result

    def _scale_loss(self, original: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        self._steps.loss_scale = scaler.get_scale()
        self._recording.scales_loss |= scaler.is_enabled()
        return original(scaler, outputs)

    def _clip(self, original: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
        parameters = [parameters] if torch.is_tensor(parameters) else list(parameters)
        with self._passes.inside("clip") as is_outermost:
            if is_outermost:
                self._steps.note_clipping(parameters, euclidean_limit(original, args, kwargs))
            return original(parameters, *args, **kwargs)

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        self._passes.enter("step")
        if not callable(closure):
            return self._steps.begin_update(optimizer, kwargs)

        def evaluate() -> Any:
            """The gradient is there only once the closure has run, which is no work of the optimizer's."""
            with self._passes.outside("step"):
                loss = closure()
            self._steps.begin_update(optimizer, kwargs)
            return loss

        return args[:1], {**kwargs, "closure": evaluate}

    def _step_scheduler(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._steps.note_scheduler_step()
        return original(*args, **kwargs)

    def _step_prepared_scheduler(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """accelerate steps a scheduler once for each rank, on purpose."""
        before = self._steps.scheduler_steps
        original(*args, **kwargs)
        self._steps.scheduler_steps = min(self._steps.scheduler_steps, before + 1)

    def _install_fsdp(self, module: ModuleType) -> None:
        def clip(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
            return self._clip(
                named_like(original, lambda _, *a, **k: original(model, *a, **k)), model.parameters(), *args, **kwargs
            )

        around(module.FullyShardedDataParallel, "clip_grad_norm_", clip)

    def _install_deepspeed(self, module: ModuleType) -> None:
        steps = self._steps

        def backward(original: Callable[..., Any], engine: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
            with self._passes.inside("backward") as is_outermost:
                if is_outermost:
                    factor = 1 / engine.gradient_accumulation_steps() if kwargs.get("scale_wrt_gas", True) else 1
                    loss = steps.begin_backward(loss, factor)
                return original(engine, loss, *args, **kwargs)

        def step(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
            """ZeRO calls the optimizer once for each group, and clips by itself."""
            self._passes.enter("step")
            self._recording.is_sharded = True
            self._recording.scales_loss |= engine.fp16_enabled()
            is_configured = engine.client_optimizer is None and engine.optimizer_name()
            self._recording.config_sets_rate |= bool(engine.scheduler_name() or is_configured)
            result = original(engine, *args, **kwargs)
            limit, norm = engine.gradient_clipping(), engine.get_global_grad_norm()
            if limit and norm is not None:
                steps.infer_clipping(limit, norm)
            steps.leave_step(engine)
            steps.forget_skipped_step()
            return result

        def clip(original: Callable[..., Any], engine: Any) -> Any:
            steps.note_clipping(list(engine.module.parameters()), engine.gradient_clipping())
            return original(engine)

        around(module.DeepSpeedEngine, "backward", backward)
        around(module.DeepSpeedEngine, "_take_model_step", step)
        around(module.DeepSpeedEngine, "clip_fp32_gradients", clip)
