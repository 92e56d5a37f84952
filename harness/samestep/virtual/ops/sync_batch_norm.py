"""The five operators behind `nn.SyncBatchNorm`, which torch implements for CUDA only."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from samestep.virtual.core.labels import Tensor


def _other_axes(values: Tensor) -> list[int]:
    return [axis for axis in range(values.dim()) if axis != 1]


def _spread(per_channel: Tensor, like: Tensor) -> Tensor:
    return per_channel.view(1, -1, *[1] * (like.dim() - 2))


def _widened(values: Tensor) -> Tensor:
    return values.float() if values.element_size() < 4 else values


def _stats(values: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    values, axes = _widened(values), _other_axes(values)
    return values.mean(axes), (values.var(axes, correction=0) + eps).rsqrt()


def _gather_stats(
    values: Tensor,
    means: Tensor,
    inverse_deviations: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    counts = counts.to(means.dtype).view(-1, 1)
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    squares = ((inverse_deviations**-2 - eps + (means - mean) ** 2) * counts).sum(0)
    for running, latest in ((running_mean, mean), (running_variance, squares / (total - 1))):
        if running is not None:
            running.lerp_(latest.to(running.dtype), momentum)
    return mean, (squares / total + eps).rsqrt()


def _normalize(
    values: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, inverse_deviation: Tensor, eps: float
) -> Tensor:
    scale = inverse_deviation if weight is None else inverse_deviation * weight
    result = (values - _spread(mean, values)) * _spread(scale, values)
    return (result if bias is None else result + _spread(bias, values)).to(values.dtype)


def _backward_reduce(
    gradient: Tensor, values: Tensor, mean: Tensor, inverse_deviation: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    gradient, axes = _widened(gradient), _other_axes(values)
    total, centered = gradient.sum(axes), (gradient * (values - _spread(mean, values))).sum(axes)
    dtype = total.dtype if weight is None else weight.dtype
    return total, centered, (centered * inverse_deviation).to(dtype), total.to(dtype, copy=True)


def _backward_elements(
    gradient: Tensor,
    values: Tensor,
    mean: Tensor,
    inverse_deviation: Tensor,
    weight: Tensor | None,
    total: Tensor,
    centered: Tensor,
    counts: Tensor,
) -> Tensor:
    count = counts.sum()
    slope = _spread(inverse_deviation**2 * centered / count, values)
    scale = _spread(inverse_deviation if weight is None else inverse_deviation * weight, values)
    result = (gradient - _spread(total / count, values) - (values - _spread(mean, values)) * slope) * scale
    return result.to(values.dtype)


KERNELS: dict[str, Callable[..., Any]] = {
    "batch_norm_stats": _stats,
    "batch_norm_gather_stats_with_counts": _gather_stats,
    "batch_norm_elemt": _normalize,
    "batch_norm_backward_reduce": _backward_reduce,
    "batch_norm_backward_elemt": _backward_elements,
}
