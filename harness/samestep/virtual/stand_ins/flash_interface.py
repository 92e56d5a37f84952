"""The functions of the `flash_attn` package. Libraries read their signatures, so these match those of release 2.8."""

from __future__ import annotations

from typing import Any

from samestep.virtual.core.labels import Tensor
from samestep.virtual.core.refusals import refuse
from samestep.virtual.stand_ins import flash_kernel
from samestep.virtual.stand_ins.flash_kernel import Call, FlashAttention

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "_flash_attn_varlen_backward",
    "_flash_attn_varlen_forward",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

flash_attn_with_kvcache = refuse("Flash attention over a cache that it manages", "Generate with an ordinary cache.")


def _attend(call: Call, q: Tensor, k: Tensor, v: Tensor, with_sums: bool) -> Any:
    output, sums = FlashAttention.apply(call, q, k, v, None)
    return (output, sums, q.new_empty(0)) if with_sums else output


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    return _attend(
        Call(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes), q, k, v, return_attn_probs
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    if block_table is not None:
        flash_attn_with_kvcache()
    call = Call(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, (cu_seqlens_q, cu_seqlens_k))
    return _attend(call, q, k, v, return_attn_probs)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    k, v = kv.unbind(2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


# Ring attention calls the two directions by itself, and merges blocks by their log-sum-exp.


def _forward(call: Call, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    output, sums, seed = flash_kernel.forward(call, q, k, v)
    return output, sums, q.new_empty(0), seed


def _backward(call: Call, given: Any, targets: Any, seed: Tensor | None) -> None:
    gradient, *parts, output, sums = given
    results = flash_kernel.backward(call, gradient, parts, output, sums, 0 if seed is None else seed)
    for target, result in zip(targets, results, strict=True):
        if target is not None:
            target.copy_(result)


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, ...]:
    window = (window_size_left, window_size_right)
    return _forward(Call(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes), q, k, v)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
) -> tuple[Tensor, ...]:
    window, starts = (window_size_left, window_size_right), (cu_seqlens_q, cu_seqlens_k)
    return _forward(Call(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, starts), q, k, v)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> None:
    call = Call(dropout_p, softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    _backward(call, (dout, q, k, v, out, softmax_lse), (dq, dk, dv), rng_state)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> None:
    window, starts = (window_size_left, window_size_right), (cu_seqlens_q, cu_seqlens_k)
    call = Call(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, starts)
    _backward(call, (dout, q, k, v, out, softmax_lse), (dq, dk, dv), rng_state)
