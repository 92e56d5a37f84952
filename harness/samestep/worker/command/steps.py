"""Seeing the losses, the clipping and the optimizer steps of any training loop, through torch's own hooks."""

from __future__ import annotations

import collections
import contextlib
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from samestep.records.recording import Recording, Replay, StepFacts
from samestep.virtual.core import patching
from samestep.worker.command import rows
from samestep.worker.command.loaders import Loaders
from samestep.worker.command.models import Models, WeightReader, WeightWriter
from samestep.worker.compat import torch_api
from samestep.worker.hooks import after, around
from samestep.worker.recorder.meter import meter
from samestep.worker.recorder.parts import Part, gradients_of
from samestep.worker.recorder.recorder import Recorder
from samestep.worker.refusals import own_work

_16_BITS = (torch.bfloat16, torch.float16)


@dataclass
class _StepSoFar:
    backwards: int = 0
    inputs: int | None = None
    divisors: set[float] = field(default_factory=set)
    rates: set[float] = field(default_factory=set)
    clip_norms: list[float | None] = field(default_factory=list)
    #: Sketches by `Part.key`: of the gradient that was clipped, and of the one that the optimizer was handed.
    unclipped: dict[str, Any] = field(default_factory=dict)
    applied: dict[str, Any] = field(default_factory=dict)
    applied_squares: dict[str, float] = field(default_factory=dict)
    is_stepping: bool = False


def rank_and_world_size() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Steps:
    """Tells the recorder what happens in a loop that knows nothing of samestep.

    A step runs from the end of the one before it to the end of the outermost call of an optimizer or an engine.
    Its first forward pass is the moment at which its weights are stored or, in a replay, set.
    """

    def __init__(
        self,
        recorder: Recorder,
        recording: Recording,
        weights: WeightWriter | WeightReader,
        replay: Replay | None,
        on_step: Callable[[collections.Counter[int]], None],
    ) -> None:
        """`on_step` is called after each step, with the number of steps that each optimizer has taken."""
        self.loaders = Loaders(replay, self._note_rank, self._note_batch)
        self.models = Models()
        #: The process that has run a backward pass. Its forks inherit this object.
        self.pid: int | None = None
        self.rank = 0
        self.is_over = False
        #: Called as the first forward pass of each step begins.
        self.on_forward: Callable[[], None] = lambda: None
        self._recorder, self._recording, self._weights, self._on_step = recorder, recording, weights, on_step
        self._now = _StepSoFar()
        self._awaits_forward = True
        self._depths: collections.Counter[str] = collections.Counter()
        self._counts: collections.Counter[int] = collections.Counter()
        self._scheduler_steps = 0
        self._loss_scale = 1.0
        #: In a replay in one process, the squared norm of each gradient right after the last backward pass.
        self._raw_squares: dict[str, float] = {}

    def install(self) -> None:
        self.models.install()
        self.loaders.install()
        torch.nn.modules.module.register_module_forward_pre_hook(self._before_forward)
        around(torch.autograd, "backward", self._backward)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(lambda optimizer, *_: self._leave_step(optimizer))
        for owner in (torch.nn.utils, torch.nn.utils.clip_grad):
            for name in ("clip_grad_norm_", "clip_grads_with_norm_", "clip_grad_value_"):
                around(owner, name, self._clip)
        around(torch.optim.lr_scheduler.LRScheduler, "step", self._step_scheduler)
        around(torch.amp.GradScaler, "scale", self._scale_loss)
        after(torch.amp.GradScaler, "update", lambda _: self._forget_skipped_step())
        patching.after_import("torch.distributed.fsdp", self._install_fsdp)
        patching.after_import("deepspeed.runtime.engine", self._install_deepspeed)
        patching.after_import(
            "accelerate.scheduler", lambda m: around(m.AcceleratedScheduler, "step", self._step_prepared_scheduler)
        )

    @own_work("record the weights")
    def keep_weights(self) -> None:
        """Record the weights that the next step starts from."""
        with _reading_weights():
            weights = [weight for weight in self.models.weights() if weight.parts and not weight.is_buffer]
            sketches = {weight.parts[0].key: weight.parts[0].sketch() for weight in weights}
        self._recorder.keep("weights", self._recorder.step - 1, sketches)
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        indices = {part.tensor.device.index for weight in weights for part in weight.parts if part.tensor.is_cuda}
        self._recording.gpus = sorted(
            {*self._recording.gpus, *(visible[i].strip() if visible[0] else str(i) for i in indices)}
        )

    @contextlib.contextmanager
    def _inside(self, what: str) -> Iterator[bool]:
        """Gives True to the outermost of several nested calls."""
        self._depths[what] += 1
        try:
            yield self._depths[what] == 1 and not self.is_over
        finally:
            self._depths[what] -= 1

    def _note_batch(self) -> int:
        self._awaits_forward |= not self._now.backwards
        self._note_rank()
        return self._recorder.step

    def _note_rank(self) -> int:
        rank, world_size = rank_and_world_size()
        if world_size >= self._recording.world_size:  # a script may leave its process group before it ends
            self.rank, self._recording.world_size = rank, world_size
        return self.rank

    def _before_forward(self, module: Any, inputs: tuple[Any, ...]) -> None:
        if self.is_over or (self._awaits_forward and torch.utils.data.get_worker_info()):
            return
        self.loaders.note_forward()
        if self._awaits_forward:
            self._awaits_forward, self._now.inputs = False, None
            self.on_forward()
            self._note_rank()
            with _reading_weights():
                if isinstance(self._weights, WeightReader):
                    self._weights.give(self.models.weights(), self._recorder.step)
                else:
                    self._weights.take(self.models.weights(), self.rank)
        if inputs and type(first := inputs[0]) is torch.Tensor and not first.is_meta:
            self._recording.uses_16_bits |= first.dtype in _16_BITS or torch.is_autocast_enabled()
            if self._now.inputs is None and not first.is_sparse:
                with own_work("record an input"):
                    self._now.inputs = rows.fingerprint(first)

    @own_work("record a loss")
    def _note_loss(self, loss: Any, factor: float) -> None:
        self.pid = os.getpid()
        self._note_rank()
        self._now.backwards += 1
        self.loaders.note_backward()
        if torch.is_tensor(loss) and loss.numel() == 1:
            self._now.divisors.update(_divisors(loss))
            self._recorder.add_loss((loss.to_local() if hasattr(loss, "to_local") else loss).detach().double() * factor)

    def _backward(self, original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        with self._inside("backward") as is_outermost:
            if is_outermost:
                self._note_loss(tensors, 1 / self._loss_scale)
            result = original(tensors, *args, **kwargs)
        if is_outermost and isinstance(self._weights, WeightReader) and self._recording.world_size == 1:
            gradients = self._gradients(self.models.optimized())
            self._raw_squares = {key: _squares(sketch) / self._loss_scale**2 for key, sketch in gradients.items()}
        return result

    def _scale_loss(self, original: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        self._loss_scale = scaler.get_scale()
        self._recording.scales_loss |= scaler.is_enabled()
        return original(scaler, outputs)

    def _forget_skipped_step(self) -> None:
        """A loss scaler skips a step whose gradient has overflowed."""
        if self._now.backwards and self._recording.scales_loss:
            self._now = _StepSoFar()
            self._recorder.discard_step()

    def _gradients(
        self, parameters: list[Any], factor: float = 1.0, squares: dict[str, float] | None = None
    ) -> dict[str, Any]:
        """Sketches by `Part.key`. `squares` is given each part's exact squared norm."""
        sketches = {}
        with _reading_weights():
            parts: Iterator[Part] = gradients_of(parameters, self.models.weights())
            for part in (part for part in parts if part.tensor.numel()):
                sketches[part.key] = part.sketch() * factor
                if squares is not None:
                    squares[part.key] = _squares(part.tensor.detach().cpu()) * factor**2
        return sketches

    def _note_clipping(self, parameters: list[Any], norm: float | None) -> None:
        self._now.unclipped |= self._gradients(parameters)
        self._now.clip_norms.append(norm)

    def _clip(self, original: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
        parameters = [parameters] if torch.is_tensor(parameters) else list(parameters)
        with self._inside("clip") as is_outermost:
            if is_outermost:
                self._note_clipping(parameters, _euclidean_limit(original, args, kwargs))
            return original(parameters, *args, **kwargs)

    def _install_fsdp(self, module: ModuleType) -> None:
        def clip(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
            return self._clip(
                _named_like(original, lambda _, *a, **k: original(model, *a, **k)), model.parameters(), *args, **kwargs
            )

        around(module.FullyShardedDataParallel, "clip_grad_norm_", clip)

    def _install_deepspeed(self, module: ModuleType) -> None:
        def backward(original: Callable[..., Any], engine: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
            with self._inside("backward") as is_outermost:
                if is_outermost:
                    self._note_loss(
                        loss, 1 / engine.gradient_accumulation_steps() if kwargs.get("scale_wrt_gas", True) else 1
                    )
                return original(engine, loss, *args, **kwargs)

        def step(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
            """ZeRO calls the optimizer once for each group, and clips by itself."""
            self._depths["step"] += 1
            self._recording.is_sharded = True
            self._recording.scales_loss |= engine.fp16_enabled()
            is_configured = engine.client_optimizer is None and engine.optimizer_name()
            self._recording.config_sets_rate |= bool(engine.scheduler_name() or is_configured)
            result = original(engine, *args, **kwargs)
            limit, norm = engine.gradient_clipping(), engine.get_global_grad_norm()
            if self._now.is_stepping and limit and norm is not None and not self._now.unclipped:
                factor = max(1.0, (float(norm) + 1e-6) / limit)
                self._now.unclipped = {key: sketch * factor for key, sketch in self._now.applied.items()}
                self._now.clip_norms = [limit]
            self._leave_step(engine)
            self._forget_skipped_step()
            return result

        def clip(original: Callable[..., Any], engine: Any) -> Any:
            self._note_clipping(list(engine.module.parameters()), engine.gradient_clipping())
            return original(engine)

        around(module.DeepSpeedEngine, "backward", backward)
        around(module.DeepSpeedEngine, "_take_model_step", step)
        around(module.DeepSpeedEngine, "clip_fp32_gradients", clip)

    def _step_scheduler(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._scheduler_steps += bool(self._counts or self._now.backwards)  # each scheduler steps once as it is made
        return original(*args, **kwargs)

    def _step_prepared_scheduler(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """accelerate steps a scheduler once for each rank, on purpose."""
        before = self._scheduler_steps
        original(*args, **kwargs)
        self._scheduler_steps = min(self._scheduler_steps, before + 1)

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._depths["step"] += 1
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            return self._note_gradients(optimizer, kwargs)

        def evaluate() -> Any:
            """The gradient is there only once the closure has run."""
            loss = closure()
            self._note_gradients(optimizer, kwargs)
            return loss

        return args[:1], {**kwargs, "closure": evaluate}

    @own_work("record a gradient")
    def _note_gradients(self, optimizer: Any, kwargs: dict[str, Any]) -> None:
        # Fused optimizers skip an overflowed step by themselves.
        if self.is_over or {**vars(optimizer), **kwargs}.get("found_inf"):
            return
        groups = [group for group in optimizer.param_groups if group["params"]]
        squares: dict[str, float] = {}
        factor = torch_api.gradient_factor(optimizer, kwargs)
        gradients = self._gradients([p for group in groups for p in group["params"]], factor, squares)
        if not self._now.backwards and not any(sketch.any() for sketch in gradients.values()):
            return  # libraries take an empty step to create the optimizer's state
        if not self._now.is_stepping:
            self._now.is_stepping, self.pid = True, os.getpid()
            self.keep_weights()
        self._now.applied = gradients | self._now.applied
        self._now.applied_squares = squares | self._now.applied_squares
        self._now.rates.update(float(group["lr"]) for group in groups if group.get("lr") is not None)

    @own_work("record a step")
    def _leave_step(self, optimizer: Any) -> None:
        self._depths["step"] -= 1
        if self._depths["step"] or not self._now.is_stepping:
            return
        now, self._now, step = self._now, _StepSoFar(), self._recorder.step
        self._recorder.keep("applied_gradient", step, now.applied)
        self._recorder.keep("unclipped_gradient", step, {k: v for k, v in now.unclipped.items() if k in now.applied})
        raw = self._raw_squares
        handed = {key: _squares(now.unclipped.get(key, sketch)) for key, sketch in now.applied.items() if key in raw}
        facts = StepFacts(
            self.loaders.batches_in(step),
            now.inputs,
            sorted(now.rates),
            self._scheduler_steps,
            now.clip_norms[0] if len(now.clip_norms) == 1 else None,
            hasattr(type(optimizer), "gradient_clipping"),
            sorted(now.divisors),
            any(not math.isclose(raw[key], squares, rel_tol=1e-3) for key, squares in handed.items()),
            now.applied_squares,
        )
        self._recorder.add_step(facts)
        self._recording.is_sharded |= any(not key.endswith("@") for key in now.applied)
        if isinstance(self._weights, WeightWriter):
            self._weights.write(step, self.rank)
        self._awaits_forward, self._scheduler_steps = True, 0
        self._counts[id(optimizer)] += 1
        self._on_step(self._counts)


@contextlib.contextmanager
def _reading_weights() -> Iterator[None]:
    with own_work("read or set the weights"), torch.no_grad(), torch.autocast("cpu", enabled=False), meter.paused():
        yield


def _squares(sketch: Any) -> float:
    return float(sketch.double().square().sum())


def _named_like(original: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    function.__name__ = original.__name__
    return function


def _euclidean_limit(clip: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> float | None:
    """The norm to which a call of one of torch's clipping functions clips, or None if it clips in another way."""
    is_by_type = clip.__name__ == "clip_grad_norm_"
    norm_type = (args[1] if len(args) > 1 else kwargs.get("norm_type", 2)) if is_by_type else 2
    if "norm" not in clip.__name__ or norm_type != 2:
        return None
    return float(args[0] if args else kwargs["max_norm"])


def _divisors(loss: Any) -> Iterator[float]:
    """The constants in the last, scalar operations of a loss's graph, each as the number that it divides by."""
    nodes = [loss.grad_fn]
    for node in nodes:
        kind = type(node).__name__
        if kind.startswith(("Div", "Mul", "Add", "Sub", "Neg")) and len(nodes) < 32:
            nodes += [child for child, _ in node.next_functions if child is not None]
        # Reading a tensor that activation checkpointing has dropped would compute it again.
        if (
            kind.startswith(("Div", "Mul"))
            and getattr(getattr(node, "_raw_saved_other", None), "unpack_hook", None) is None
        ):
            with contextlib.suppress(RuntimeError, AttributeError, TypeError, ZeroDivisionError):
                constant = abs(float(torch.as_tensor(node._saved_other).detach()))
                yield constant if kind.startswith("Div") else 1 / constant
