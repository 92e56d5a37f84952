"""Stand-ins for the flash and the memory-efficient attention operators of CUDA, and for their backward operators.

The CPU's fused kernel does the work where it can. Backward uses the output and the log-sum-exp that it is given,
as on CUDA, because ring attention hands it those of the whole sequence along with one block of keys.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from samestep.virtual.core.labels import Tensor, TensorBase

_aten = torch.ops.aten
_cpu_forward = _aten._scaled_dot_product_flash_attention_for_cpu.default
_cpu_backward = _aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_Generator, _rand, _randint, _zeros = torch.Generator, torch.rand, torch.randint, torch.zeros
_real_device = TensorBase.device.__get__
#: The memory-efficient kernel pads its log-sum-exp to a multiple of this many queries.
_QUERY_BLOCK = 32


@dataclass
class Attention:
    """One call of attention, in the form that both of CUDA's kernels reduce to."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    dropout: float
    is_causal: bool
    scale: float | None
    seed: Tensor
    #: Unless this is 0, a tanh keeps the scores below it.
    softcap: float = 0.0

    def __post_init__(self) -> None:
        self.group = self.query.size(1) // self.key.size(1)
        if self.group > 1:
            self.key, self.value = (part.repeat_interleave(self.group, 1) for part in (self.key, self.value))
        is_plain = not self.dropout and not self.softcap and self.query.size(3) == self.value.size(3)
        self.suits_cpu_kernel = is_plain and _real_device(self.query).type == "cpu"
        self.factor = self.query.size(3) ** -0.5 if self.scale is None else self.scale

    def forward(self) -> tuple[Tensor, Tensor]:
        if self.suits_cpu_kernel:
            options = {"attn_mask": self.bias, "scale": self.scale}
            output, sums = _cpu_forward(self.query, self.key, self.value, 0.0, self.is_causal, **options)
            return output, sums
        scores = self._scores()
        sums = scores.logsumexp(-1).nan_to_num(nan=torch.nan, neginf=0.0)  # a query that sees no key gives zeros
        weights = (scores - sums[..., None]).exp() * self._kept(scores)
        output = TensorBase.to(weights @ self.value.float(), self.query.dtype)
        return output.transpose(1, 2).contiguous().transpose(1, 2), sums  # the layout that CUDA's kernels give

    def backward(self, gradient: Tensor, output: Tensor, sums: Tensor, *, for_bias: bool = False) -> list[Tensor]:
        if sums.shape != self.query.shape[:3]:  # the CPU's kernel would read past its end
            raise RuntimeError(
                "the backward of attention needs a log-sum-exp for each query, which forward did not keep"
            )
        inputs, of_scores = (self.query, self.key, self.value), None
        if self.suits_cpu_kernel and not for_bias:
            options = {"attn_mask": self.bias, "scale": self.scale}
            results = _cpu_backward(gradient, *inputs, output, sums, 0.0, self.is_causal, **options)
        else:
            query, key, value, gradient, output = (part.float() for part in (*inputs, gradient, output))
            weights = (self._scores() - sums[..., None]).exp()
            kept = self._kept(weights)
            of_scores = weights * (gradient @ value.mT * kept - (gradient * output).sum(-1, keepdim=True))
            if self.softcap:
                of_scores *= 1 - (self._products() / self.softcap).square()
            results = of_scores @ key * self.factor, of_scores.mT @ query * self.factor, (weights * kept).mT @ gradient
        of_query, *shared = results
        if self.group > 1:
            shared = [part.unflatten(1, (-1, self.group)).sum(2) for part in shared]
        gradients = [of_query, *shared, of_scores if for_bias else None]
        dtype = self.query.dtype
        return [part if part is None or part.dtype is dtype else TensorBase.to(part, dtype) for part in gradients]

    def _products(self) -> Tensor:
        products = self.query.float() @ self.key.float().mT * self.factor
        return (products / self.softcap).tanh() * self.softcap if self.softcap else products

    def _scores(self) -> Tensor:
        scores = self._products()
        if self.bias is not None:
            scores += self.bias
        return scores + _hidden_above(scores, scores.shape[-2:], 0) if self.is_causal else scores

    def _kept(self, weights: Tensor) -> Any:
        """Return the factor by which dropout multiplies each weight. Backward draws it again from the same seed."""
        if not self.dropout:
            return 1.0
        draws = _rand(weights.shape, generator=_Generator().manual_seed(int(self.seed)), device="cpu")
        return (draws >= self.dropout) / ((1 - self.dropout) or 1)


def _hidden_above(like: Tensor, shape: Any, diagonal: int) -> Tensor:
    return TensorBase.new_full(like, shape, -torch.inf).triu(diagonal + 1)


def new_seed(dropout: float) -> Tensor:
    return _randint(2**62, (), device="cpu") if dropout else _zeros((), dtype=torch.int64, device="cpu")


def _flash(query: Tensor, key: Tensor, value: Tensor, dropout: float, is_causal: bool, *rest: Any) -> Attention:
    """Flash attention aligns a causal mask with the last key, where the other kernels align it with the first."""
    shape = queries, keys = query.size(2), key.size(2)
    if is_causal and queries != keys:
        return Attention(query, key, value, _hidden_above(query, shape, keys - queries), dropout, False, *rest)
    return Attention(query, key, value, None, dropout, is_causal, *rest)


def _flash_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    seed = new_seed(dropout)
    output, sums = _flash(query, key, value, dropout, is_causal, scale, seed).forward()
    no_mask = TensorBase.new_empty(query, 0)
    return output, sums, None, None, query.size(2), key.size(2), seed, new_seed(0), no_mask


def _flash_backward(gradient: Tensor, *args: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    query, key, value, output, sums, *_, dropout, is_causal, seed, _ = args
    return tuple(_flash(query, key, value, dropout, is_causal, scale, seed).backward(gradient, output, sums)[:3])


def _efficient_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    wants_sums: bool,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    seed = new_seed(dropout)
    output, sums = Attention(query, key, value, bias, dropout, is_causal, scale, seed).forward()
    padding = -query.size(2) % _QUERY_BLOCK if wants_sums else -query.size(2)
    return output, torch.constant_pad_nd(sums, (0, padding), torch.inf), seed, new_seed(0)


def _efficient_backward(gradient: Tensor, *args: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    query, key, value, bias, output, sums, seed, _, dropout, wanted, *is_causal = args
    attention = Attention(query, key, value, bias, dropout, any(is_causal), scale, seed)
    return tuple(attention.backward(gradient, output, sums[..., : query.size(2)], for_bias=wanted[3]))


KERNELS: dict[str, Callable[..., Any]] = {
    "_scaled_dot_product_flash_attention": _flash_forward,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_efficient_attention": _efficient_forward,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
}
