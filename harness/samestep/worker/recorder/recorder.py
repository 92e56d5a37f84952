"""Recording a rank's trace. Trainers are hooked up to it by `trainer_hooks`; a training loop calls it directly."""

from __future__ import annotations

import contextlib
import functools
import numbers
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import safetensors.torch
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from samestep.records import codec
from samestep.records.inspection import Purpose
from samestep.records.job import UNREACHED_NORM, RunFolder
from samestep.records.recording import StepFacts
from samestep.records.trace import Step, TensorKind, Trace, tensor_key
from samestep.records.usage import Defaults
from samestep.worker.compat import torch_api
from samestep.worker.recorder.audit import Audit, module_devices
from samestep.worker.recorder.engagement import EngagementWatch
from samestep.worker.recorder.inspector import Inspector
from samestep.worker.recorder.meter import meter
from samestep.worker.recorder.wrappers import find_wrapper, local_part, plain_name
from samestep.worker.refusals import Misconfigured


@dataclass
class _StepSoFar:
    audit: Audit = field(default_factory=Audit)
    losses: list[float] = field(default_factory=list)
    rows: list[str] = field(default_factory=list)
    gradient_squares: float = 0.0
    unclipped_norm: Any = None
    learning_rate: float | None = None
    router_losses: list[float] = field(default_factory=list)
    batch_devices: set[str] = field(default_factory=set)
    #: Element counts by the identity of each stepped tensor. ZeRO calls the optimizer once per group.
    stepped: dict[int, int] = field(default_factory=dict)
    optimizers: dict[int, Any] = field(default_factory=dict)


class Recorder:
    """Watches one rank from `begin` to `finish`, whatever trains on it, and writes its trace after each step.

    Users' functions know it as `run.probe`. `name_rows` turns a row of tokens into the names of the rows in it.
    """

    def __init__(
        self,
        folder: RunFolder,
        trace: Trace,
        models: dict[str, Any],
        name_rows: Callable[[list[int]], list[str]] | None = None,
    ) -> None:
        self._name_rows = name_rows
        self._folder = folder
        self._trace = trace
        self._models = models
        self._tensors: dict[str, Any] = {}
        self._now = _StepSoFar()
        self._given_shape: tuple[int, ...] = ()
        #: The number of steps that a resumed run skips.
        self.steps_before = 0
        #: Whether the optimizer's gradients are kept even in a run that has a reference.
        self.keeps_gradients = False
        #: By name, the shape of each parameter before tensor parallelism splits it.
        self.whole_shapes: dict[str, tuple[int, ...]] = {}
        #: The coefficient of a router's loss, where a trainer has one of its own.
        self.router_coefficient: float | None = None

    @property
    def started(self) -> bool:
        return self._trace.started

    @property
    def step(self) -> int:
        """The step in progress, from 1."""
        return self.steps_before + self._recorded_step

    @property
    def _recorded_step(self) -> int:
        return len(self._trace.steps) + 1

    @meter.paused()
    def begin(self, model: Any, **roles: Any) -> None:
        """Call once `model` is wrapped and placed. `roles` name the models that `load_model` did not make."""
        self._models.update((role, module) for role, module in roles.items() if isinstance(module, torch.nn.Module))
        self._models.setdefault("policy", model)
        self._wrapper = find_wrapper(model, self.whole_shapes)
        self._engagement = EngagementWatch(self._wrapper, self._models["policy"])
        self._trainable = {plain_name(name): p for name, p in model.named_parameters() if p.requires_grad}
        for role, module in self._models.items():
            if (embeddings := _token_embeddings(module)) is not None:
                embeddings.register_forward_pre_hook(functools.partial(self._note_batch, role), prepend=True)
        self._models["policy"].register_forward_pre_hook(self._note_shape, with_kwargs=True)
        self._models["policy"].register_forward_hook(self._note_router_loss)
        register_optimizer_step_pre_hook(self._note_gradients)
        self._trace.started = True
        weights = self._wrapper.trainable_weights()
        self.keep("weights", 0, weights)
        for weight in weights.values():
            self._trace.weight_rounding = max(self._trace.weight_rounding, torch.finfo(weight.dtype).eps / 2)

    def add_loss(self, loss: Any) -> None:
        """One micro-batch's part of the step's loss. A rank's parts are summed, and ranks are averaged."""
        self._now.audit.note("policy", "loss", "loss", loss)
        self._now.losses.append(float(loss.detach()))

    @meter.paused()
    def add_local_gradient(self, loss: Any, loss_scale: float = 1.0) -> None:
        """Call before `backward`, with the same loss. Differentiating it apart shows what this rank contributes."""
        if not self._is_own_reference() or self._now.stepped:
            return
        parameters = list(self._trainable.values())
        try:
            gradients = torch.autograd.grad(loss * loss_scale, parameters, retain_graph=True, allow_unused=True)
        except RuntimeError as error:
            if "use_reentrant" in str(error):
                return  # reentrant checkpoints can be differentiated by `backward` alone
            raise
        for name, gradient in zip(self._trainable, gradients, strict=True):
            if gradient is not None:
                key = tensor_key("local_gradient", self._recorded_step, name)
                self._tensors[key] = self._tensors.get(key, 0) + gradient.float().cpu().contiguous() / loss_scale

    def clips_to(self, norm: float) -> None:
        """Say that gradients are clipped, so that local ones can be held against what is applied."""
        self._trace.clip_norm = min(norm, self._trace.clip_norm or norm)

    def add_unclipped_norm(self, norm: Any) -> None:
        """Clipping hides a gradient that is wrong by a factor, so the norm from before it is compared too."""
        if norm is not None:
            self._now.unclipped_norm = norm

    def watch_clipping(self) -> None:
        """Call before the training code is imported, so that a loop need not report torch's own clipping."""
        stock = torch.nn.utils.clip_grad_norm_

        @functools.wraps(stock)
        def clip(parameters: Any, max_norm: float, norm_type: float = 2.0, *args: Any, **kwargs: Any) -> Any:
            norm = stock(parameters, max_norm, norm_type, *args, **kwargs)
            # Earlier stages of a user's function may train and clip before the one that is recorded.
            if self.started and max_norm < UNREACHED_NORM and norm_type == 2:
                self.clips_to(max_norm)
                self.add_unclipped_norm(norm)
            return norm

        torch.nn.utils.clip_grad_norm_ = torch.nn.utils.clip_grad.clip_grad_norm_ = clip

    def inspect(self, purpose: Purpose | None) -> None:
        """Given a purpose, also record what it takes to explain a finding."""
        if purpose:
            self.keeps_gradients = True
            Inspector(self._trace.inspection, lambda: len(self._trace.steps), purpose).install()

    def add_metrics(self, step: int, logged: dict[str, Any]) -> None:
        for name, value in logged.items():
            if isinstance(value, numbers.Real) and not isinstance(value, bool):
                self._trace.metrics.setdefault(name, {})[str(step)] = float(value)

    def end_step(self) -> None:
        """Call on every rank after each optimizer step."""
        if not self.started:
            raise Misconfigured("run.probe.end_step was called before run.probe.begin")
        meter.end_step()
        self._record_step()

    @meter.paused()
    def _record_step(self) -> None:
        engine = self._wrapper.model
        if hasattr(type(engine), "get_global_grad_norm") and 0 < engine.gradient_clipping() < UNREACHED_NORM:
            self.clips_to(engine.gradient_clipping())  # DeepSpeed clips by itself
            self.add_unclipped_norm(engine.get_global_grad_norm())
        now, self._now = self._now, _StepSoFar()
        for role, module in self._models.items():
            now.audit.note_model(role, module)
        self._audit_the_rest(now.audit)
        for optimizer in now.optimizers.values():
            now.audit.note_state(optimizer)
        weights = self._wrapper.trainable_weights()
        self.keep("weights", self._recorded_step, weights)
        if self._trace.engagement is None:
            trainable = sum(weight.numel() for weight in weights.values())
            self._trace.engagement = self._engagement.result(
                trainable, sum(now.stepped.values()), len(now.batch_devices)
            )
            self._trace.modules = module_devices(self._models)
        frozen = {role: _frozen_checksum(role, module) for role, module in self._models.items()}
        loss = sum(now.losses) if now.losses else None
        norm = now.unclipped_norm
        norm = None if norm is None else float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)
        router_loss = sum(now.router_losses) / max(len(now.router_losses), 1)
        observed = (loss, now.gradient_squares, now.rows, now.audit.placements(), frozen, norm)
        self._trace.steps.append(Step(*observed, learning_rate=now.learning_rate, router_loss=router_loss))
        self.write_trace()

    def add_step(self, facts: StepFacts) -> None:
        """End a step whose weights and gradients the caller has kept, as for a command, whose models have no roles."""
        meter.end_step()
        now, self._now = self._now, _StepSoFar()
        self._trace.steps.append(Step(sum(now.losses) if now.losses else None, 0.0, [], [], facts=facts))

    def discard_step(self) -> None:
        self._now = _StepSoFar()

    def write_trace(self) -> None:
        codec.write(self._folder.trace(self._trace.rank), self._trace)

    def add_logits(self, logits: Any) -> None:
        self.keep("logits", 0, {"": logits.detach().cpu().contiguous()})

    def add_defaults(self, defaults: Defaults) -> None:
        self._trace.defaults = defaults

    def finish(self, *, with_tensors: bool = True) -> None:
        safetensors.torch.save_file(self._tensors if with_tensors else {}, self._folder.tensors(self._trace.rank))

    def _is_own_reference(self) -> bool:
        return self._trace.reference == "same_ranks" and self._wrapper.name in ("none", "ddp")

    def _audit_the_rest(self, audit: Audit) -> None:
        """What the trained model holds around the models with a role, such as a value head."""
        seen = {id(tensor) for model in self._models.values() for tensor in (*model.parameters(), *model.buffers())}
        trained = self._wrapper.model
        for kind, tensors in (("parameter", trained.named_parameters()), ("buffer", trained.named_buffers())):
            for name, tensor in tensors:
                if id(tensor) not in seen:
                    audit.note("policy", kind, name, tensor)

    def _note_shape(self, model: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._given_shape = tuple(getattr(kwargs.get("input_ids"), "shape", ()))

    def _note_batch(self, role: str, layer: Any, inputs: tuple[Any, ...]) -> None:
        if not inputs:
            return
        tokens = inputs[0]
        if tokens.dim() == 2 and tokens.shape == self._given_shape[::-1] != self._given_shape:
            tokens = tokens.T  # the model puts the sequence first
        self._now.audit.note(role, "batch", "input_ids", tokens)
        # Seen at the embeddings and without padding, rows look the same under every collator and release.
        if self._name_rows and role == "policy" and torch.is_grad_enabled() and tokens.dim():
            self._now.batch_devices.add(str(tokens.device))
            for packed in local_part(tokens).reshape(-1, tokens.shape[-1]).tolist():
                self._now.rows += self._name_rows(packed)

    def _note_router_loss(self, model: Any, inputs: Any, output: Any) -> None:
        balance = getattr(output, "aux_loss", None)
        if balance is not None and torch.is_tensor(balance) and torch.is_grad_enabled():
            config = getattr(model, "config", None)
            own = getattr(getattr(config, "text_config", config), "router_aux_loss_coef", 0.0)
            coefficient = own if self.router_coefficient is None else self.router_coefficient
            self._now.router_losses.append(coefficient * float(balance.detach().mean()))

    @meter.paused()
    def _note_gradients(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        now = self._now
        now.optimizers[id(optimizer)] = optimizer
        if now.learning_rate is None:
            now.learning_rate = next((float(g["lr"]) for g in optimizer.param_groups if g.get("lr") is not None), None)
        names = {id(parameter): name for name, parameter in self._trainable.items()}
        factor = torch_api.gradient_factor(optimizer, kwargs)
        for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            if parameter.grad is None or id(parameter) in now.stepped:
                continue
            name = names.get(id(parameter), f"flat partition {len(now.stepped)}")
            now.audit.note("optimizer", "gradient", name, parameter.grad)
            is_split = hasattr(parameter.grad, "device_mesh") and hasattr(parameter, "device_mesh")
            own = torch_api.local_like(parameter.grad, parameter) if is_split else local_part(parameter.grad)
            gradient = own.detach().cpu().double() * factor
            now.stepped[id(parameter)] = gradient.numel()
            now.gradient_squares += float(gradient.square().sum()) / self._wrapper.copies(parameter)
            if self.keeps_gradients or self._is_own_reference():
                self.keep("applied_gradient", self._recorded_step, {name: gradient.contiguous()})

    def keep(self, kind: TensorKind, step: int, tensors: dict[str, Any]) -> None:
        """Store tensors beside the trace."""
        self._tensors.update((tensor_key(kind, step, name), tensor.float()) for name, tensor in tensors.items())


def _token_embeddings(model: Any) -> Any:
    """The layer that tokens enter. In a multimodal model, an image's positions may be embedded before it."""
    with contextlib.suppress(AttributeError, NotImplementedError):
        if isinstance(layer := model.get_input_embeddings(), torch.nn.Embedding):
            return layer
    return next((layer for layer in model.modules() if isinstance(layer, torch.nn.Embedding)), None)


def _frozen_checksum(role: str, model: Any) -> int:
    checksum = 0
    for parameter in model.parameters():
        if role in ("reference", "reward") or not parameter.requires_grad:
            content = local_part(parameter).detach().cpu().reshape(-1)
            checksum = zlib.crc32(content.view(torch.uint8).numpy(), checksum) if content.numel() else checksum
    return checksum
