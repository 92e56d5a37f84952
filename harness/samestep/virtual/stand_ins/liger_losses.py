"""Liger's two cross-entropy losses, which scripts call by themselves, for a stack that lacks Liger."""

from __future__ import annotations

from typing import Any

import torch

from samestep.records import changes
from samestep.virtual.core import hollow
from samestep.virtual.core.labels import Tensor
from samestep.virtual.core.refusals import refuse
from samestep.virtual.stand_ins.launches import require_one_gpu
from samestep.virtual.stand_ins.liger_package import ADVICE


class LigerCrossEntropyLoss(torch.nn.Module):  # type: ignore[misc]
    """Cross-entropy in fp32, with an optional cap on the logits and a penalty on the square of their log-sum-exp."""

    def __init__(
        self,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        softcap: float | None = None,
        **others: Any,
    ) -> None:
        super().__init__()
        if hollow.is_on:
            refuse("Measuring memory without Liger's own loss", ADVICE)()
        for name in (name for name, value in others.items() if value and not name.endswith("_dtype")):
            refuse(f"The option {name} without Liger's own loss", ADVICE)()
        self.class_weights, self.ignore_index, self.penalty = weight, ignore_index, lse_square_scale
        self.label_smoothing, self.reduction, self.softcap = label_smoothing, reduction, softcap

    def forward(self, _input: Tensor, target: Tensor) -> Tensor:
        return self._loss(_input, target).to(_input.dtype)

    def _loss(self, logits: Tensor, target: Tensor) -> Tensor:
        changes.note("Liger is not installed, so its cross-entropy was computed with plain torch operators.")
        require_one_gpu("Liger's cross-entropy", [logits, target])
        logits = (logits.float() / self.softcap).tanh() * self.softcap if self.softcap else logits.float()
        counted = target != self.ignore_index
        options = {"ignore_index": self.ignore_index, "label_smoothing": self.label_smoothing, "reduction": "none"}
        losses = torch.nn.functional.cross_entropy(logits, target, self.class_weights, **options)
        penalties = self.penalty * logits.logsumexp(-1).square() * counted
        if self.reduction == "mean" and counted.any():  # without a counted token, Liger gives 0 where torch gives NaN
            total = counted.sum() if self.class_weights is None else self.class_weights[target[counted]].sum()
            return losses.sum() / total + penalties.sum() / counted.sum()
        return losses + penalties if self.reduction == "none" else (losses + penalties).sum()


class LigerFusedLinearCrossEntropyLoss(LigerCrossEntropyLoss):
    """The same loss, of the logits that a linear layer makes from hidden states."""

    def __init__(self, ce_weight: Tensor | None = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(ce_weight, *args, **kwargs)

    def forward(self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None) -> Tensor:  # type: ignore[override]
        return self._loss(torch.nn.functional.linear(_input, lin_weight, bias), target)
