"""The helpers that models import from `flash_attn`: for padding, rotary embeddings and cross-entropy."""

from __future__ import annotations

from typing import Any

import torch

from samestep.records import changes
from samestep.virtual.core.labels import Tensor
from samestep.virtual.core.refusals import refuse

__all__ = [
    "CrossEntropyLoss",
    "apply_rotary_emb",
    "cross_entropy_loss",
    "index_first_axis",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
]


def index_first_axis(values: Tensor, indices: Tensor) -> Tensor:
    return values.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put((indices,), values)


def unpad_input(hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None) -> tuple[Any, ...]:
    """Return the kept tokens end to end, their places, the rows' starts, the longest length, and the used lengths."""
    kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    places, lengths = kept.flatten().nonzero()[:, 0], kept.sum(-1)
    starts = torch.constant_pad_nd(lengths.cumsum(0), (1, 0)).int()
    tokens = index_first_axis(hidden_states.flatten(0, 1), places)
    return tokens, places, starts, int(lengths.max()), attention_mask.sum(-1).int()


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def cross_entropy_loss(
    logits: Tensor,
    labels: Tensor,
    precomputed_lse: Tensor | None = None,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    process_group: Any = None,
) -> tuple[Tensor, Tensor]:
    """Return each row's loss in fp32, and the part of it that penalizes the square of its log-sum-exp."""
    if process_group is not None:
        refuse("Flash attention's cross-entropy over a split vocabulary", "Use torch's loss_parallel.")()
    changes.note("Flash attention's cross-entropy was computed with plain torch operators.")
    scaled, options = logits.float() * logit_scale, {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    penalties = lse_square_scale * scaled.logsumexp(-1).square() * (labels != ignore_index)
    return torch.nn.functional.cross_entropy(
        scaled, labels, reduction="none", **options
    ) + penalties, penalties.detach()


class CrossEntropyLoss(torch.nn.Module):  # type: ignore[misc]
    """`cross_entropy_loss` with a reduction over the rows that count."""

    def __init__(
        self, ignore_index: int = -100, reduction: str = "mean", return_z_loss: bool = False, **options: Any
    ) -> None:
        super().__init__()
        self.ignore_index, self.reduction, self.return_z_loss, self.options = (
            ignore_index,
            reduction,
            return_z_loss,
            options,
        )

    def forward(self, input: Tensor, target: Tensor, precomputed_lse: Tensor | None = None) -> Any:
        losses = cross_entropy_loss(input, target, ignore_index=self.ignore_index, **self.options)
        divisor = (target != self.ignore_index).sum() if self.reduction == "mean" else 1
        loss, penalty = (each if self.reduction == "none" else each.sum() / divisor for each in losses)
        return (loss, penalty) if self.return_z_loss else loss


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: Any = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotate pairs among the first features of each head by the angle of the token's position in its row."""
    changes.note("Flash attention's rotary embedding was computed with plain torch operators.")
    tokens, offsets = torch.arange(x.size(-3), device=x.device), torch.as_tensor(seqlen_offsets, device=x.device)
    if cu_seqlens is None:
        positions = tokens + offsets.reshape(-1, 1)
    else:
        rows = torch.bucketize(tokens, cu_seqlens[1:-1], right=True)
        positions = tokens - cu_seqlens[rows] + (offsets[rows] if offsets.dim() else offsets)
    cos, sin = (table[positions].unsqueeze(-2).float() for table in (cos, sin))
    width, axis = 2 * cos.size(-1), -1 if interleaved else -2
    first, second = x[..., :width].float().unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    rotated = torch.stack([first * cos - second * sin, first * sin + second * cos], axis).flatten(-2)
    result = torch.cat([rotated.to(x.dtype), x[..., width:]], -1)
    return x.copy_(result) if inplace else result
