"""The functions of FlashAttention-3, which has no dropout. vLLM's build of it adds attention sinks as `s_aux`."""

from __future__ import annotations

from typing import Any

from samestep.virtual.core.labels import Tensor
from samestep.virtual.stand_ins.flash_interface import flash_attn_with_kvcache
from samestep.virtual.stand_ins.flash_kernel import Call, FlashAttention

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    *,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    s_aux: Tensor | None = None,
) -> Any:
    results = FlashAttention.apply(Call(0.0, softmax_scale, causal, window_size, softcap), q, k, v, s_aux)
    return results if return_attn_probs else results[0]


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    s_aux: Tensor | None = None,
) -> Any:
    call = Call(0.0, softmax_scale, causal, window_size, softcap, starts=(cu_seqlens_q, cu_seqlens_k))
    results = FlashAttention.apply(call, q, k, v, s_aux)
    return results if return_attn_probs else results[0]
