"""Fitting a run's gradient to its parts: `gradient = sum of weight * part`, by least squares."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy

from samestep.checks.compare.gaps import tensor_gaps
from samestep.checks.compare.tensors import Tensors, distance, dot, total_norm, weighted
from samestep.checks.compare.tolerances import Tolerances

_NEARLY_ONE = 0.02


@dataclass(frozen=True)
class Fit:
    """How much each part counts for in a gradient."""

    weights: list[float]
    #: The share of the gradient that the parts do not account for, and whether that is only rounding.
    residual: float
    is_exact: bool

    @property
    def total(self) -> float:
        """1 for any weighted mean, be it by rows or by tokens."""
        return sum(self.weights)


def agree(gradient: Tensors, expected: Tensors, tolerances: Tolerances) -> bool:
    size, expected_size = total_norm(gradient), total_norm(expected)
    gaps = tensor_gaps("", 0, gradient, expected, tolerances.parameter)
    return abs(size - expected_size) <= tolerances.gradient_norm * expected_size and all(g.is_tolerated for g in gaps)


def fit(gradient: Tensors, parts: Sequence[Tensors], tolerances: Tolerances) -> Fit:
    """Return the simplest weights that are exact: equal ones, then those of a mean, then any.

    Parts that point nearly the same way leave single weights undetermined, so a simpler answer comes first.
    """
    products = numpy.array([[dot(one, other) for other in parts] for one in parts])
    along, count = numpy.array([dot(part, gradient) for part in parts]), len(parts)
    mean = numpy.full(count, 1 / count)
    candidates = [mean, numpy.full(count, along.sum() / (products.sum() or 1.0))]
    if sum(tensor.size for tensor in gradient.values()) > count:  # or any gradient would fit
        keeping_sum = numpy.eye(count) - 1 / count
        shift = _solved(keeping_sum @ products @ keeping_sum, keeping_sum @ (along - products @ mean))
        # A mean over nearly equal token counts also looks like equal weights with a factor that is nearly 1.
        candidates.insert(1 if abs(candidates[1].sum() - 1) < _NEARLY_ONE else 2, mean + keeping_sum @ shift)
        candidates.append(_solved(products, along))
    for weights in candidates:
        combined = weighted(parts, weights.tolist())
        if is_exact := agree(gradient, combined, tolerances):
            break
    return Fit(weights.tolist(), distance(gradient, combined) / (total_norm(gradient) or 1.0), is_exact)


def _solved(matrix: numpy.ndarray, target: numpy.ndarray) -> numpy.ndarray:
    return numpy.asarray(numpy.linalg.lstsq(matrix, target, rcond=1e-10)[0])
