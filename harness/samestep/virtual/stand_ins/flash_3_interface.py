"""The functions of FlashAttention-3, which has no dropout. vLLM's build of it adds attention sinks as `s_aux`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from samestep.virtual.core.labels import Tensor
from samestep.virtual.core.refusals import refuse
from samestep.virtual.stand_ins.flash_interface import flash_attn_with_kvcache
from samestep.virtual.stand_ins.flash_kernel import Call, FlashAttention

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    s_aux: Tensor | None = None,
) -> Any:
    _refuse_given(qv=qv, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, attention_chunk=attention_chunk)
    call = Call(0.0, softmax_scale, causal, window_size, softcap, generation=3)
    results = FlashAttention.apply(call, q, k, v, s_aux)
    return results if return_attn_probs else results[0]


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    s_aux: Tensor | None = None,
) -> Any:
    _refuse_given(qv=qv, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, attention_chunk=attention_chunk)
    starts, used = (cu_seqlens_q, cu_seqlens_k), (seqused_q, seqused_k)
    call = Call(0.0, softmax_scale, causal, window_size, softcap, starts=starts, used=used, generation=3)
    results = FlashAttention.apply(call, q, k, v, s_aux)
    return results if return_attn_probs else results[0]


def without_sinks(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function as builds other than vLLM's have it. Libraries read from its signature what it takes."""
    signature = inspect.signature(function)
    signature = signature.replace(parameters=[each for each in signature.parameters.values() if each.name != "s_aux"])

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        signature.bind(*args, **kwargs)
        return function(*args, **kwargs)

    vars(checked)["__signature__"] = signature
    return checked


def _refuse_given(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None and not (isinstance(value, int) and value == 0):
            refuse(f"The argument {name} of FlashAttention-3", "Leave it out.")()
