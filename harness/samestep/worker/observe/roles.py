"""Knowing which of a process's models is the policy, the reference and so on, and watching what each is given."""

from __future__ import annotations

import contextlib
import functools
import itertools
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import torch

from samestep.records.finding import Finding
from samestep.records.recording import Recording
from samestep.records.tokens import PAD
from samestep.worker.observe.audit import Audit
from samestep.worker.observe.parts import local_part


@dataclass
class Given:
    """What the models with a role have been given and have returned in the step so far."""

    audit: Audit = field(default_factory=Audit)
    tokens: list[list[int]] = field(default_factory=list)
    batch_devices: set[str] = field(default_factory=set)
    router_losses: list[float] = field(default_factory=list)


class Roles:
    """A Trainer's attributes tell the roles, or a script does. Where neither does, the trained model is the policy."""

    def __init__(self, recording: Recording) -> None:
        self.models: dict[str, Any] = {}
        self.given = Given()
        #: The coefficient of a router's loss, where a trainer has one of its own.
        self.router_coefficient: float | None = None
        self._recording = recording
        self._hooks: list[Any] = []
        self._given_positions: Any = None
        self._given_shape: tuple[int, ...] = ()

    def assign(self, models: dict[str, Any]) -> None:
        self.models.update((role, model) for role, model in models.items() if isinstance(model, torch.nn.Module))

    def watch(self) -> None:
        """Call when training begins."""
        if self._hooks:
            return
        for role, model in self.models.items():
            if (embeddings := _token_embeddings(model)) is not None:
                note = _Unsaved(functools.partial(self._note_batch, role))
                self._hooks.append(embeddings.register_forward_pre_hook(note, prepend=True))
        if (policy := self.models.get("policy")) is not None:
            self._hooks.append(policy.register_forward_pre_hook(_Unsaved(self._note_shape), with_kwargs=True))
            self._hooks.append(policy.register_forward_hook(_Unsaved(self._note_router_loss)))

    def stop_watching(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def naming_the_model(self, finding: Finding, frames: list[FrameType]) -> Finding:
        """Add to a finding about a misplaced tensor the role of the model whose code was innermost."""
        roles = {id(layer): role for role, model in self.models.items() for layer in model.modules()}
        running = (roles.get(id(frame.f_locals.get("self"))) for frame in reversed(frames))
        role = next(filter(None, running), None) if finding.check == "placement" else None
        return replace(finding, message=f"{finding.message}, in the {role} model") if role else finding

    def _note_shape(self, model: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._given_shape = tuple(getattr(kwargs.get("input_ids"), "shape", ()))
        self._given_positions = kwargs.get("position_ids")

    def _note_batch(self, role: str, layer: Any, inputs: tuple[Any, ...]) -> None:
        if not inputs or not torch.is_tensor(tokens := inputs[0]):
            return
        self.given.audit.note(role, "batch", "input_ids", tokens)
        if role != "policy" or not torch.is_grad_enabled() or not tokens.dim():
            return
        self.given.batch_devices.add(str(tokens.device))
        if tokens.dim() == 2 and tokens.shape == self._given_shape[::-1] != self._given_shape:
            tokens = tokens.T  # the model puts the sequence first
        # Seen at the embeddings and without padding, rows look the same under every collator and release.
        for row in local_part(tokens).reshape(-1, tokens.shape[-1]).tolist() if self._recording.intent.rows else ():
            self.given.tokens += ([token for token in part if token != PAD] for part in self._unjoined(row))

    def _unjoined(self, row: list[int]) -> list[list[int]]:
        """A collator may join a batch into one row, in which the positions of each part start at 0."""
        positions = self._given_positions
        if not torch.is_tensor(positions) or not tuple(positions.shape) == self._given_shape == (1, len(row)):
            return [row]
        starts = [at for at, position in enumerate(positions[0].tolist()) if at and not position and row[at] != PAD]
        return [row[start:end] for start, end in itertools.pairwise([0, *starts, len(row)])]

    def _note_router_loss(self, model: Any, inputs: Any, output: Any) -> None:
        balance = getattr(output, "aux_loss", None)
        if balance is not None and torch.is_tensor(balance) and torch.is_grad_enabled():
            config = getattr(model, "config", None)
            own = getattr(getattr(config, "text_config", config), "router_aux_loss_coef", 0.0)
            coefficient = own if self.router_coefficient is None else self.router_coefficient
            self.given.router_losses.append(coefficient * float(balance.detach().mean()))


class _Unsaved:
    """A hook that does nothing in a copy of its module, since a script may copy or pickle a model with its hooks."""

    def __init__(self, function: Any = None) -> None:
        self._function = function

    def __call__(self, *args: Any) -> None:
        if self._function:
            self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Unsaved, ()


def _token_embeddings(model: Any) -> Any:
    """Return the layer that tokens enter. In a multimodal model, an image's positions may be embedded before it."""
    with contextlib.suppress(AttributeError, NotImplementedError):
        if isinstance(layer := model.get_input_embeddings(), torch.nn.Embedding):
            return layer
    return next((layer for layer in model.modules() if isinstance(layer, torch.nn.Embedding)), None)
