"""Reading from the graph of a loss what it was divided by."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import torch

_SCALAR_NODES = ("Div", "Mul", "Add", "Sub", "Neg", "ToCopy", "Clone", "View", "Squeeze", "Alias")
_MOST_NODES = 32
#: How torch's loss functions save `reduction="mean"`.
_MEAN = 1


def divisors_of(loss: Any) -> tuple[list[float], list[float]]:
    """Return the constants that the last, scalar operations divide by, and the number of terms in each mean below."""
    constants, counts, edges = [], [], [(loss.grad_fn, 0)] if loss.grad_fn else []
    for node, output in edges:
        kind = type(node).__name__
        if math.prod(node._input_metadata[output].shape) != 1:
            continue
        with contextlib.suppress(RuntimeError, AttributeError, TypeError, ValueError, ZeroDivisionError):
            if kind.startswith(("Div", "Mul")):
                constant = abs(float(torch.as_tensor(_saved(node, "other")).detach()))
                constants.append(constant if kind.startswith("Div") else 1 / constant)
            elif kind.startswith("Mean"):
                counts.append(float(node._saved_self_sym_numel))
            elif node._saved_reduction == _MEAN:
                is_weighted = hasattr(node, "_raw_saved_total_weight")
                counts.append(float(_saved(node, "total_weight") if is_weighted else _saved(node, "self").numel()))
        # Wrappers such as DDP pass each of a model's outputs through a function of their own, unchanged.
        is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
        if (is_custom or kind.startswith(_SCALAR_NODES)) and len(edges) < _MOST_NODES:
            inputs = node.next_functions[output : output + 1] if is_custom else node.next_functions
            edges += [edge for edge in inputs if edge[0] is not None and edge not in edges]
    return [each for each in constants if math.isfinite(each)], counts


def _saved(node: Any, name: str) -> Any:
    if getattr(getattr(node, f"_raw_saved_{name}", None), "unpack_hook", None) is not None:
        raise AttributeError(name)  # activation checkpointing has dropped it, and would compute it again
    return getattr(node, f"_saved_{name}")
