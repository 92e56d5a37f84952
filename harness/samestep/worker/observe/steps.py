"""Recording the losses, the gradients and the updates of each step of any training loop."""

from __future__ import annotations

import collections
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from samestep.records.recording import MicroBatch, Recording, Step, TensorKind, tensor_key
from samestep.records.replay import Replay
from samestep.virtual.core import hollow
from samestep.virtual.core.devices import name_on_machine
from samestep.worker.compat import torch_api
from samestep.worker.observe.audit import module_devices
from samestep.worker.observe.drivers import Drivers
from samestep.worker.observe.engagement import EngagementWatch, wrapper_of
from samestep.worker.observe.frozen import FrozenWeights
from samestep.worker.observe.gradients import brief, is_rounded, squares_of
from samestep.worker.observe.inputs import Inputs
from samestep.worker.observe.loaders import Loaders
from samestep.worker.observe.local import LocalGradient
from samestep.worker.observe.losses import divisors_of
from samestep.worker.observe.meter import meter
from samestep.worker.observe.models import Models, reading_weights
from samestep.worker.observe.parts import Part, Weight, directly, gradients_of, host_copy
from samestep.worker.observe.passes import Passes
from samestep.worker.observe.roles import Given, Roles
from samestep.worker.refusals import own_work
from samestep.worker.replay.sides import Replaying, Storing
from samestep.worker.replay.updates import Settings, settings_of


@dataclass
class _StepSoFar:
    micro_batches: list[MicroBatch] = field(default_factory=list)
    rates: set[float] = field(default_factory=set)
    clip_norms: list[float | None] = field(default_factory=list)
    #: Sketches by `Part.key`: of the gradient as backward left it, as it was clipped, and as the optimizer got it.
    local: dict[str, Any] = field(default_factory=dict)
    unclipped: dict[str, Any] = field(default_factory=dict)
    applied: dict[str, Any] = field(default_factory=dict)
    applied_squares: dict[str, float] = field(default_factory=dict)
    #: Copies of the trained weights, made as the optimizer is called.
    before: dict[str, Part] | None = None
    rounds_state: bool = False
    stepped: dict[str, int] = field(default_factory=dict)
    stated_losses: list[float] = field(default_factory=list)
    stated_norm: float | None = None


def rank_and_world_size() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Steps:
    """Records what happens in a loop that knows nothing of samestep.

    A step runs from the end of the one before it to the end of the outermost call of an optimizer or an engine.
    Its first forward pass is the moment at which its weights are stored or, in a replay, set.
    """

    def __init__(
        self,
        recording: Recording,
        side: Storing | Replaying,
        replay: Replay | None,
        on_step: Callable[[collections.Counter[int]], None],
    ) -> None:
        """`on_step` is called after each step, with the number of steps that each optimizer has taken."""
        self.loaders = Loaders(replay, self.note_rank, self._note_batch)
        self.models = Models()
        self.passes = Passes(recording, self._before_forward)
        self.roles = Roles(recording)
        self.drivers = Drivers(recording, self.roles)
        #: By `tensor_key`.
        self.tensors: dict[str, Any] = {}
        #: The process that has run a backward pass. Its forks inherit this object.
        self.pid: int | None = None
        self.rank = 0
        #: Called as the first forward pass of each step begins.
        self.on_forward: Callable[[], None] = lambda: None
        self.on_batch: Callable[[], None] = lambda: None
        #: Called for each loss and each optimizer step of the whole run, also after the recorded ones.
        self.on_backward: Callable[[Any], None] = lambda _: None
        self.on_update: Callable[[], None] = lambda: None
        self.on_version: Callable[[], None] = lambda: None
        self.updates = 0
        self._recording, self._side, self._on_step = recording, side, on_step
        self._frozen, self._local = FrozenWeights(recording, self.models), LocalGradient(self._scale_in_backward)
        self._engagement: EngagementWatch | None = None
        self.inputs = Inputs(lambda: side.tape(self.note_rank()), recording, self.passes, self.loaders, self._moment)
        self._replay = replay
        self._now = _StepSoFar()
        self._awaits_forward, self._has_backward = True, False
        self._counts: collections.Counter[int] = collections.Counter()
        self.scheduler_steps = 0
        self.loss_scale = 1.0

    def install(self) -> None:
        self.models.install()
        self.loaders.install()
        self.passes.install()
        self.drivers.install()
        if not hollow.is_on:  # such a run is never replayed
            self.inputs.install()

    @property
    def step(self) -> int:
        """The recorded step in progress, from 1."""
        return len(self._recording.steps) + 1

    def end(self) -> None:
        """Call when the compared steps are over."""
        with reading_weights():
            self._keep_weights(weights := self.models.weights())
            if self._side.is_compared:
                self._frozen.compare(weights, self.step - 1)
        self.passes.has_ended, self.loaders.is_storing = True, False
        self.roles.stop_watching()

    def state_loss(self, loss: float) -> None:
        if not self._awaits_forward and not self.passes.is_over:
            self._now.stated_losses.append(loss)

    def state_norm(self, norm: float) -> None:
        self._now.stated_norm = norm if self._now.micro_batches else None

    def state_local_gradient(self, loss: Any) -> None:
        if not self.passes.is_over:
            with meter.paused():
                self._local.state(loss)

    def end_step_without_optimizer(self) -> None:
        """What the script did to its gradient cannot be seen, so the change of the weights stands for it."""
        if self._has_backward and not self.models.optimized():
            with reading_weights():
                updates = self._updates(self._now, self.models.weights())
            self._now.applied = {key: -sketch for key, sketch in updates.items()}
            self._now.applied_squares = {key: squares_of(sketch) for key, sketch in self._now.applied.items()}
            self._now.stepped = {key: part.tensor.numel() for key, part in (self._now.before or {}).items()}
            self.passes.enter("step")
            self.leave_step(None)

    def _keep_weights(self, weights: list[Weight]) -> dict[str, Part]:
        """Record the weights that the next step starts from, and return their parts."""
        parts = self._parameters(weights)
        self._keep("weights", self.step - 1, {key: part.sketch() for key, part in parts.items()})
        devices = {part.tensor.device for part in parts.values()}
        gpus = (name_on_machine(each.index) for each in devices if each.type == "cuda")
        self._recording.gpus = sorted({*self._recording.gpus, *gpus})
        return parts

    def _parameters(self, weights: list[Weight]) -> dict[str, Part]:
        stale = self._stale_names(weights)
        parts = (weight.parts[0] for weight in weights if weight.parts and not weight.is_buffer)
        return {part.key: part for part in parts if part.name not in stale}

    def _stale_names(self, weights: list[Weight]) -> set[str]:
        return self.models.left_to_others(weights) if self._recording.is_split_by_hand else set()

    def _keep(self, kind: TensorKind, step: int, sketches: dict[str, Any]) -> None:
        for key, sketch in sketches.items():
            self.tensors[tensor_key(kind, step, key)] = sketch if self._side.is_compared else brief(sketch)

    def _moment(self) -> tuple[int, int]:
        return self.step, len(self._now.micro_batches)

    def _note_batch(self) -> int:
        self.on_batch()
        self._awaits_forward |= not self._now.micro_batches
        self.note_rank()
        return self.updates + 1 if self.passes.is_over else self.step

    def note_rank(self) -> int:
        rank, world_size = rank_and_world_size()
        if world_size >= self._recording.world_size:  # a script may leave its process group before it ends
            self.rank, self._recording.world_size = rank, world_size
            self._recording.rank = rank
        return self.rank

    def _before_forward(self) -> None:
        self.loaders.note_forward()
        if self.passes.is_over:
            return
        # An evaluation may come first, and a script may load or build its weights after that.
        begins_training = torch.is_grad_enabled() and not self.passes.has_trained and not self.passes.in_module
        if (self._awaits_forward or begins_training) and not self.passes.is_inside("step"):
            self._awaits_forward = False
            self.on_forward()
            with reading_weights():
                self.inputs.note_forward()
                self._begin_step()

    def _begin_step(self) -> None:
        weights = self.models.weights()
        if self.step == 1 and not self._now.micro_batches:
            self.drivers.note_roles()
            self.roles.watch()
            if self._replay and self._recording.intent.is_exact and not self._engagement:
                self._keep("loaded", 0, {key: part.sketch() for key, part in self._parameters(weights).items()})
            self._engagement = self._engagement or EngagementWatch()
            is_ddp = any(wrapper_of(model) == "ddp" for _, model in self.models.roots())
            if is_ddp and self._recording.intent.reference == "same_ranks":
                self._local.watch(weights)
        if self._side.is_compared:
            self._frozen.compare(weights, self.step - 1)
        weights = self._side.begin_forward(self.models, weights, self.step, self.note_rank())
        if self._replay:
            self._frozen.remember(weights)
        if self._recording.framework == "config" and not self.models.optimized():
            self._take_start(weights)

    def _take_start(self, weights: list[Weight]) -> None:
        self.pid, parts = os.getpid(), self._keep_weights(weights)
        names = {weight.stepped.name for weight in weights if weight.stepped and weight.is_trained}
        trained = {key: part for key, part in parts.items() if part.name in names}
        self._now.before = {key: part.on_cpu() for key, part in trained.items() if self._side.is_compared}
        for dtype in {part.tensor.dtype for part in trained.values()}:
            self._recording.weight_rounding = max(self._recording.weight_rounding, torch.finfo(dtype).eps / 2)

    def _scale_in_backward(self) -> float | None:
        return self.loss_scale if self.passes.is_inside("backward") and not self.passes.is_over else None

    @own_work("record a loss")
    def _note_loss(self, loss: Any, factor: float) -> None:
        if self.passes.is_waiting:
            self._recording.trained_unannounced = True
            return
        self.pid, self._has_backward = os.getpid(), True
        self.note_rank()
        self.loaders.note_backward()
        self.on_backward(loss)
        micro_batch = MicroBatch(None, rows=self.passes.end_micro_batch())
        if self.passes.is_over:
            return
        if torch.is_tensor(loss) and loss.numel() == 1:
            value = (loss.to_local() if hasattr(loss, "to_local") else loss).detach().double() * factor
            self.roles.given.audit.note("policy", "loss", "loss", loss)
            constants, counts = divisors_of(loss)
            denominator = math.prod([*constants, *counts]) / factor
            micro_batch = MicroBatch(float(value), denominator, constants, micro_batch.rows)
        self._now.micro_batches.append(micro_batch)

    def begin_backward(self, loss: Any, factor: float) -> Any:
        """Note a loss, of which `factor` times counts, and return the one that the backward pass is to take."""
        self._note_loss(loss, factor)
        if not self._replay or not self._replay.loss_factors or self.passes.is_over or not torch.is_tensor(loss):
            return loss
        return loss * self._replay.loss_factors[self.rank][self.step - 1][len(self._now.micro_batches) - 1]

    def end_backward(self) -> None:
        if self._replay and self._replay.dealing and not (self.passes.is_over or self._recording.intent.reference):
            with reading_weights():
                parts = self._gradients(self.models.optimized())
                self._now.local = {part.key: part.sketch() / self.loss_scale for part in parts}

    def forget_skipped_step(self) -> None:
        """A loss scaler skips a step whose gradient has overflowed."""
        if self._now.micro_batches and self._recording.scales_loss:
            self._now, self.roles.given = _StepSoFar(), Given()
            self._local.take()

    def _gradients(self, parameters: list[Any]) -> list[Part]:
        return [part for part in gradients_of(parameters, self.models.weights()) if part.tensor.numel()]

    def note_clipping(self, parameters: list[Any], norm: float | None) -> None:
        # What an optimizer does by itself shows in its update.
        if self._now.applied or self.passes.is_over:
            return
        with reading_weights():
            self._now.unclipped |= {part.key: part.sketch() for part in self._gradients(parameters)}
        self._now.clip_norms.append(norm)

    def infer_clipping(self, limit: float, norm: Any) -> None:
        """Work out the gradient before a clipping that could not be watched, from the `norm` that it had."""
        if self._now.applied and not self._now.unclipped:
            factor = max(1.0, (float(norm) + 1e-6) / limit)
            self._now.unclipped = {key: sketch * factor for key, sketch in self._now.applied.items()}
            self._now.clip_norms = [limit]

    def note_scheduler_step(self) -> None:
        # Each scheduler steps once as it is made.
        self.scheduler_steps += bool(self._counts or self._now.micro_batches)

    def begin_update(self, optimizer: Any, kwargs: dict[str, Any]) -> None:
        # Fused optimizers skip an overflowed step by themselves.
        if self.passes.is_over or {**vars(optimizer), **kwargs}.get("found_inf"):
            return
        now, factor = self._now, torch_api.gradient_factor(optimizer, kwargs)
        with reading_weights():
            groups = [group for group in optimizer.param_groups if group["params"]]
            weights = self.models.weights()
            handed: list[tuple[Part, Settings]] = [
                (part, settings_of(group))
                for group in groups
                for part in gradients_of(group["params"], weights)
                if part.tensor.numel() and part.key not in now.applied
            ]
            if not now.micro_batches and not any(part.tensor.any() for part, _ in handed):
                return  # libraries take an empty step to create the optimizer's state
            if now.before is None:
                self._take_start(weights)
            names = {id(w.stepped.tensor): w.stepped.name.partition(":")[2] for w in weights if w.stepped}
            self.roles.given.audit.note_gradients(optimizer, names)
            for part, _ in handed:
                now.applied[part.key], now.stepped[part.key] = part.sketch() * factor, part.tensor.numel()
                now.applied_squares[part.key] = squares_of(host_copy(part.tensor, torch.float32).numpy()) * factor**2
            now.rates.update(float(group["lr"]) for group in groups if group.get("lr") is not None)
            self._side.hand_over(handed, groups, weights, factor, self.step)
        self.passes.is_optimizing = True

    def end_update(self, optimizer: Any) -> None:
        self.passes.is_optimizing = False
        self._side.restore_settings()
        states = (
            value
            for state in getattr(optimizer, "state", {}).values()
            if isinstance(state, dict)
            for value in state.values()
        )
        self._now.rounds_state |= any(torch.is_tensor(value) and is_rounded(value) for value in states)
        self.leave_step(optimizer)

    @own_work("record a step")
    def leave_step(self, optimizer: Any) -> None:
        self.passes.leave("step")
        if self.passes.is_inside("step"):
            return
        self.updates, self._has_backward = self.updates + self._has_backward, False
        self.on_version()
        self.on_update()
        if self._now.before is None:
            return
        now, self._now, step = self._now, _StepSoFar(), self.step
        self._keep("applied_gradient", step, now.applied)
        for kind, sketches in (
            ("unclipped_gradient", now.unclipped),
            ("local_gradient", now.local or self._local.take()),
        ):
            self._keep(kind, step, {key: sketch for key, sketch in sketches.items() if key in now.applied})  # type: ignore[arg-type]
        meter.end_step()
        with reading_weights():
            weights = self.models.weights()
            self._keep("update", step, self._updates(now, weights))
            self._recording.steps.append(self._described(now, optimizer, weights))
        self.drivers.note_framework()
        self._recording.is_sharded |= any(not key.endswith("@") for key in now.applied)
        self._awaits_forward, self.scheduler_steps, self.passes.has_reduced_in_step = True, 0, False
        self._counts[id(optimizer)] += 1
        self._recording.is_synthetic = self.inputs.are_synthetic
        self._recording.stored_steps += self._side.is_compared
        with reading_weights():
            self._side.end_step(step, self.rank, self._counts, self._stale_names(weights))
        self.loaders.is_storing &= self._side.is_compared
        self._on_step(self._counts)

    def _updates(self, now: _StepSoFar, weights: list[Weight]) -> dict[str, Any]:
        after_step, sketches = self._parameters(weights), {}
        for key, part in (item for item in (now.before or {}).items() if item[0] in after_step):
            new, old = (host_copy(each.tensor, torch.float32) for each in (after_step[key], part))
            with directly(new):
                sketches[key] = part.holding(new - old).sketch()
        return sketches

    def _described(self, now: _StepSoFar, optimizer: Any, weights: list[Weight]) -> Step:
        given, self.roles.given = self.roles.given, Given()
        roots, stepped = dict(self.models.roots()), collections.Counter[str]()
        for key, elements in now.stepped.items():
            stepped[f"{key.partition(':')[0]}:"] += elements
        prefix = max(roots, key=lambda prefix: stepped[prefix], default="")
        trained = roots.get(prefix, torch.nn.Module())
        # A trainer may have wrapped the model once before, for another purpose.
        first = next(trained.parameters(), None)
        called = (root for root in roots.values() if root in self.passes.trained_modules)
        trained = next((root for root in called if next(root.parameters()) is first), trained)
        models = {"policy": trained, **self.roles.models}
        if self._engagement:
            own = [w for w in weights if w.parts and not w.is_buffer and w.parts[0].name.startswith(prefix)]
            devices = len(given.batch_devices)
            self._recording.engagement = self._engagement.result(trained, models["policy"], own, now.stepped, devices)
            self._recording.modules, self._engagement = module_devices(models), None
            holders = ((p, role) for p, root in roots.items() for role, m in models.items() if m in root.modules())
            self._recording.roles = dict(reversed([*holders]))
        return Step(
            self.loaders.batches_in(self.step),
            now.micro_batches,
            sorted(now.rates),
            self.scheduler_steps,
            now.clip_norms[0] if len(now.clip_norms) == 1 else None,
            hasattr(type(optimizer), "gradient_clipping"),
            self.passes.has_reduced_in_step,
            now.rounds_state,
            now.applied_squares,
            given.audit.placements(models, trained),
            given.tokens,
            sum(given.router_losses) / max(len(given.router_losses), 1),
            sum(now.stated_losses) if len(now.stated_losses) == len(now.micro_batches) > 0 else None,
            now.stated_norm,
        )
