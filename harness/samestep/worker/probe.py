"""How a script tells the observer what it cannot see. A trainer's function knows this as `run.probe`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from samestep.records.recording import Recording
from samestep.worker.observe.steps import Steps
from samestep.worker.refusals import Misconfigured


class Probe:
    """Every call is optional. Until `begin`, the observer ignores whatever the script trains."""

    #: That of this process, if it runs a script.
    current: Probe

    def __init__(self, steps: Steps, recording: Recording) -> None:
        self.recording, self.intent = recording, recording.intent
        self.started = False
        self._steps = steps
        steps.passes.is_waiting = True

    @property
    def step(self) -> int:
        """The step in progress, from 1."""
        return self._steps.updates + 1

    def begin(self, model: Any = None, **roles: Any) -> None:
        """Say that the training which is to be checked begins. `roles` name further models, such as `reference`."""
        self._steps.roles.assign({"policy": model, **self._steps.roles.models, **roles})
        self.started, self._steps.passes.is_waiting = True, False

    def begin_trainer(self, trainer: Any) -> None:
        self._steps.drivers.named = trainer
        self.begin()

    def name_model(self, role: str, model: Any) -> None:
        self._steps.roles.assign({role: model})

    def model(self, role: str) -> Any:
        return self._steps.roles.models.get(role)

    def set_up(self, whole_shapes: dict[str, tuple[int, ...]]) -> None:
        """Say that no module so far is the script's, and what shapes parameters have before they are cut."""
        self._steps.models.forget_modules()
        self._steps.models.whole_shapes = whole_shapes

    @contextlib.contextmanager
    def unseen(self) -> Iterator[None]:
        """Keep the forward passes in this block from counting as training or as an evaluation."""
        was_waiting, self._steps.passes.is_waiting = self._steps.passes.is_waiting, True
        yield
        self._steps.passes.is_waiting = was_waiting

    def add_loss(self, loss: Any) -> None:
        """State one micro-batch's part of the step's loss, where that is not what `backward` is called on."""
        self._steps.state_loss(float(loss.detach()))

    def add_local_gradient(self, loss: Any) -> None:
        """Before `backward`, state the loss whose gradient this rank should contribute."""
        self._steps.state_local_gradient(loss)

    def add_unclipped_norm(self, norm: Any) -> None:
        """State the gradient's norm, if it was clipped by other means than torch's functions."""
        if norm is not None:
            self._steps.state_norm(float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm))

    def end_step(self) -> None:
        """End a step in which the script has changed the weights without an optimizer."""
        if not self.started:
            raise Misconfigured("run.probe.end_step was called before run.probe.begin")
        self._steps.end_step_without_optimizer()
