"""Arithmetic on sketches, which stand for the weights or the gradient of a whole model."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy
from numpy.typing import NDArray

#: By parameter name.
Tensors = dict[str, NDArray[numpy.floating]]


def norm(tensor: NDArray[numpy.floating]) -> float:
    return math.sqrt(float(numpy.square(tensor).sum()))


def total_norm(tensors: Tensors) -> float:
    return math.sqrt(sum(norm(tensor) ** 2 for tensor in tensors.values()))


def dot(one: Tensors, other: Tensors) -> float:
    return sum(float(one[name] @ other[name]) for name in one.keys() & other.keys())


def weighted(parts: Sequence[Tensors], weights: Sequence[float]) -> Tensors:
    total: Tensors = {}
    for part, weight in zip(parts, weights, strict=True):
        for name, tensor in part.items():
            total[name] = total.get(name, 0) + tensor * weight
    return total


def distance(one: Tensors, other: Tensors) -> float:
    return total_norm(weighted([one, other], [1, -1]))


def is_aligned(one: Tensors, other: Tensors) -> bool:
    """Whether two gradients point nearly the same way, so that they differ mostly by a factor."""
    return dot(one, other) > 0.8 * total_norm(one) * total_norm(other)


def shown_name(name: str) -> str:
    """Return a parameter's name without the region, and without its model where that is the first of its class."""
    model, _, rest = name.rpartition("@")[0].partition(":") if "@" in name else name.partition(":")
    return rest if model.endswith("#0") else f"{rest} of {model}"
