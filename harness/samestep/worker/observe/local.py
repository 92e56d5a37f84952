"""Adding up the gradient of one rank's own losses, before DDP averages it over the ranks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from samestep.worker.observe.models import reading_weights
from samestep.worker.observe.parts import Weight, whole_part


class LocalGradient:
    """A parameter's hooks see each backward pass's gradient before it is accumulated, and so before it is reduced."""

    def __init__(self, loss_scale: Callable[[], float | None]) -> None:
        """`loss_scale` gives None outside the backward passes that count."""
        self._loss_scale = loss_scale
        self._parameters: dict[str, Any] = {}
        self._seen: dict[str, Any] = {}
        self._stated: dict[str, Any] = {}

    def watch(self, weights: list[Weight]) -> None:
        for part in (weight.stepped for weight in weights if weight.stepped and weight.is_trained):
            if part.name not in self._parameters and part.is_whole and part.tensor.requires_grad:
                self._parameters[part.name] = part.tensor
                part.tensor.register_hook(functools.partial(self._see, part.name))

    def state(self, loss: Any) -> None:
        """Differentiate a loss apart from the script's own backward pass, and let that count instead."""
        parameters = list(self._parameters.values())
        try:
            gradients = (
                torch.autograd.grad(loss, parameters, retain_graph=True, allow_unused=True) if parameters else ()
            )
        except RuntimeError as error:
            if "use_reentrant" in str(error):
                return  # reentrant checkpoints can be differentiated by `backward` alone
            raise
        for name, gradient in zip(self._parameters, gradients, strict=True):
            _add(self._stated, name, gradient, 1.0)

    def take(self) -> dict[str, Any]:
        """Return the sketches of the step that has ended."""
        taken, self._seen, self._stated = self._stated or self._seen, {}, {}
        return taken

    def _see(self, name: str, gradient: Any) -> None:
        if scale := self._loss_scale():
            _add(self._seen, name, gradient, scale)


def _add(sums: dict[str, Any], name: str, gradient: Any, scale: float) -> None:
    if gradient is not None:
        with reading_weights():
            part = whole_part(name, gradient.to_dense())
            sums[part.key] = sums.get(part.key, 0) + part.sketch() / scale
