"""The mathematics of flash attention, for a batch of equal rows or for rows of any length laid end to end."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from samestep.records import changes
from samestep.virtual.core.labels import Tensor, TensorBase
from samestep.virtual.ops.attention_kernels import Attention, new_seed
from samestep.virtual.stand_ins.launches import inside_kernel, is_skipped, require, require_one_gpu

#: The dtypes that the real kernels take. A replay in fp32 adds its own.
dtypes = {torch.float16, torch.bfloat16}
_MAX_WIDTH = 256


@dataclass(frozen=True)
class Call:
    """All that one call of flash attention is given besides its queries, keys and values.

    Those have the shape (rows, tokens, heads, width). With `starts`, they are (tokens, heads, width) instead.
    """

    dropout: float
    scale: float | None
    is_causal: bool
    #: How many keys a query sees to its left and to its right. A negative number means all of them.
    window: tuple[int, int]
    softcap: float
    alibi_slopes: Tensor | None = None
    #: The first token of each row and then the end of the last row, for the queries and for the keys.
    starts: tuple[Tensor, Tensor] | None = None
    #: How many of each row's tokens count, for the queries and for the keys. None means all.
    used: tuple[Tensor | None, Tensor | None] = (None, None)
    #: FlashAttention-3 takes some things that its predecessor refuses.
    generation: int = 2


def dropout_rate(asked: float) -> float:
    """Return the rate to apply. `samestep check` hooks in here to notice dropout and to replay without it."""
    return asked


def _validate(call: Call, query: Tensor, key: Tensor, value: Tensor) -> None:
    require(query.dtype in dtypes, "FlashAttention only support fp16 and bf16 data type")
    require(key.dtype is query.dtype, "query and key must have the same dtype")
    require(value.dtype is query.dtype, "query and value must have the same dtype")
    slopes = [] if call.alibi_slopes is None else [call.alibi_slopes]
    used = [counts for counts in call.used if counts is not None]
    require_one_gpu("flash attention", [query, key, value, *(call.starts or ()), *used, *slopes])
    dimensions = 3 if call.starts else 4
    require(query.dim() == key.dim() == dimensions, f"q, k and v must have {dimensions} dimensions")
    widths = query.size(-1), value.size(-1)
    may_differ = call.generation == 3 and (widths[0] <= 64 or (128 < widths[0] <= 192 and 96 < widths[1] <= 128))
    require(widths[0] == widths[1] or may_differ, f"the head dimensions of q and v, {widths}, may not differ so")
    fits = key.shape[:-1] == value.shape[:-1] and key.size(-1) == query.size(-1) and key.shape[:-3] == query.shape[:-3]
    require(fits, f"the shapes of q, k and v do not fit: {[tuple(part.shape) for part in (query, key, value)]}")
    require(query.size(-1) <= _MAX_WIDTH, f"FlashAttention forward only supports head dimension at most {_MAX_WIDTH}")
    require(query.size(-2) % key.size(-2) == 0, "Number of heads in key/value must divide number of heads in query")
    require(not (call.softcap and call.dropout), "Softcapping does not support dropout for now")
    require(all(part.dtype is torch.float32 for part in slopes), "ALiBi slopes must have dtype fp32")
    for name, starts, part in zip("qk", call.starts or (), (query, key), strict=False):
        require(starts.dtype is torch.int32, f"cu_seqlens_{name} must have dtype int32")
        require(starts.is_contiguous() or call.generation == 3, f"cu_seqlens_{name} must be contiguous")
        require(starts.dim() == 1 and len(starts) > 1, "batch size must be positive")
        require(int(starts[-1]) <= len(part), f"cu_seqlens_{name} ends beyond the {len(part)} tokens of {name}")
    require(not call.starts or len(call.starts[0]) == len(call.starts[1]), "cu_seqlens_q and _k differ in their rows")


def _bias(call: Call, query: Tensor, key: Tensor, slopes: Tensor | None) -> Tensor | None:
    """Return what is added to the scores, or None where a plain causal mask or no mask will do."""
    queries, keys = query.size(2), key.size(2)
    left, right = call.window[0], 0 if call.is_causal else call.window[1]
    if left < 0 and slopes is None and (right < 0 or (call.is_causal and queries == keys)):
        return None
    # The last query lines up with the last key.
    places = TensorBase.new_ones(query, max(queries, keys), dtype=torch.float32).cumsum(0)
    ahead = places[:keys] - places[:queries, None] - (keys - queries)
    bias = ahead * 0 if slopes is None else -slopes.reshape(-1, query.size(1), 1, 1) * ahead.abs()
    return bias.masked_fill(((ahead > right) & (right >= 0)) | ((ahead < -left) & (left >= 0)), -torch.inf)


@dataclass(frozen=True)
class _Rows:
    """Rows of equal length that attend in one go. Its methods return views with the heads before the tokens."""

    of_queries: slice | None
    of_keys: slice | None

    def queries(self, tensor: Tensor) -> Tensor:
        return (tensor if self.of_queries is None else tensor[None, self.of_queries]).transpose(1, 2)

    def keys(self, tensor: Tensor) -> Tensor:
        return (tensor if self.of_keys is None else tensor[None, self.of_keys]).transpose(1, 2)

    def sums(self, tensor: Tensor) -> Tensor:
        return tensor if self.of_queries is None else tensor[None, :, self.of_queries]


def _spans(starts: Tensor, used: Tensor | None) -> list[slice]:
    bounds = starts.tolist()
    ends = bounds[1:] if used is None else [start + size for start, size in zip(bounds, used.tolist(), strict=False)]
    return list(map(slice, bounds, ends))


def _split(call: Call, query: Tensor, key: Tensor, value: Tensor, seed: Tensor) -> Iterator[tuple[_Rows, Attention]]:
    if is_skipped([query, key, value]):
        return
    groups = [_Rows(None, None)]
    if call.starts:
        spans = map(_spans, call.starts, call.used)
        groups = list(map(_Rows, *spans))
    for index, rows in enumerate(groups):
        parts = [part.contiguous() for part in (rows.queries(query), rows.keys(key), rows.keys(value))]
        if all(part.numel() for part in parts):
            slopes = call.alibi_slopes
            slopes = slopes[index] if call.starts and slopes is not None and slopes.dim() == 2 else slopes
            bias = _bias(call, parts[0], parts[1], slopes)
            is_causal = call.is_causal and bias is None
            options = (call.dropout, is_causal, call.scale, seed + index, call.softcap)
            yield rows, Attention(parts[0], parts[1], parts[2], bias, *options)


def _by_head(call: Call, per_token: Tensor) -> Tensor:
    return per_token.transpose(0, 1) if call.starts else per_token.transpose(1, 2)


def forward(call: Call, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, the log-sum-exp of each head and query, and the seed of the dropout."""
    _validate(call, query, key, value)
    changes.note("Flash attention was computed with plain torch operators.")
    call = replace(call, dropout=dropout_rate(call.dropout))
    output = query.new_zeros(*query.shape[:-1], value.size(-1))
    sums = query.new_zeros(_by_head(call, query[..., 0]).shape, dtype=torch.float32)
    # The draw comes from the GPU's generator, whose state checkpointing restores.
    seed = torch.randint(2**62, (), device=query.device).cpu() if call.dropout else new_seed(0)
    with inside_kernel():
        for rows, attention in _split(call, query, key, value, seed):
            for target, result in zip((rows.queries(output), rows.sums(sums)), attention.forward(), strict=True):
                target.copy_(result)
    return output, sums, seed


def backward(call: Call, gradient: Tensor, parts: Any, output: Tensor, sums: Tensor, seed: Tensor) -> list[Tensor]:
    """Return the gradients of the query, the key and the value in `parts`."""
    call = replace(call, dropout=dropout_rate(call.dropout))
    query, key, value = parts
    gradients = [part.new_zeros(part.shape) for part in parts]
    query.new_empty(query.shape, dtype=torch.float32)  # the real kernel sums the query's gradient in such a buffer
    with inside_kernel():
        for rows, attention in _split(call, query, key, value, seed):
            given = (rows.queries(gradient).contiguous(), rows.queries(output).contiguous(), rows.sums(sums))
            results = attention.backward(*given)
            for view, target, result in zip((rows.queries, rows.keys, rows.keys), gradients, results, strict=False):
                view(target).copy_(result)
    return gradients


class FlashAttention(torch.autograd.Function):  # type: ignore[misc]
    """Attention that keeps only its output and the log-sum-exp for backward, as the real kernel does.

    A sink is a further score for each head, which takes its share of the softmax and has no value.
    """

    @staticmethod
    def forward(context: Any, call: Call, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Any:
        output, sums, seed = forward(call, query, key, value)
        if sinks is not None:
            with_sinks = sums.logaddexp(sinks.float()[:, None])
            output, sums = output.mul_(_by_head(call, (sums - with_sinks).exp())[..., None]), with_sinks
        context.call, context.seed = call, seed
        context.save_for_backward(query, key, value, output, sums, sinks)
        context.mark_non_differentiable(sums)
        return output, sums

    @staticmethod
    def backward(context: Any, gradient: Tensor, of_sums: Tensor) -> Any:
        *parts, output, sums, sinks = context.saved_tensors
        of_sinks = None
        if sinks is not None:
            pull = _by_head(context.call, (gradient.float() * output.float()).sum(-1))
            of_sinks = -((sinks.float()[:, None] - sums).exp() * pull).sum(-1).reshape(-1, len(sinks)).sum(0)
        return None, *backward(context.call, gradient, parts, output, sums, context.seed), of_sinks
