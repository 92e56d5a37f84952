"""The helpers that models import from `flash_attn`: removing and restoring padding, and rotary embeddings."""

from __future__ import annotations

from typing import Any

import torch

from samestep.records import changes
from samestep.virtual.core.labels import Tensor

__all__ = ["apply_rotary_emb", "index_first_axis", "pad_input", "unpad_input"]


def index_first_axis(values: Tensor, indices: Tensor) -> Tensor:
    return values.index_select(0, indices)


def unpad_input(hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None) -> tuple[Any, ...]:
    """Return the kept tokens end to end, their places, the rows' starts, the longest length, and the used lengths."""
    kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    places, lengths = kept.flatten().nonzero()[:, 0], kept.sum(-1)
    starts = torch.constant_pad_nd(lengths.cumsum(0), (1, 0)).int()
    tokens = index_first_axis(hidden_states.flatten(0, 1), places)
    return tokens, places, starts, int(lengths.max()), attention_mask.sum(-1).int()


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return padded.index_put((indices,), hidden_states).unflatten(0, (batch, seqlen))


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
