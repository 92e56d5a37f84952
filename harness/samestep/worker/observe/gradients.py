"""Reading what a step does to its gradient: its size, its clipping, and the state that an optimizer keeps of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy
import torch

#: A step that no replay repeats keeps this many numbers of each tensor, which is enough to compare the ranks.
_BRIEF = 16


def squares_of(sketch: Any) -> float:
    return float(numpy.square(sketch, dtype="float64").sum())


def brief(sketch: Any) -> Any:
    """A few sums over the sketch, with its norm."""
    sums = numpy.pad(sketch, (0, -len(sketch) % _BRIEF)).reshape(-1, _BRIEF).sum(0)
    return sums * (numpy.linalg.norm(sketch) / numpy.linalg.norm(sums)) if sums.any() else sums


def is_rounded(state: Any) -> bool:
    """Whether a tensor of an optimizer's state is quantized, also inside a subclass that looks like plain numbers."""
    return bool(state.element_size() == 1 or (type(state) is not torch.Tensor and not hasattr(state, "device_mesh")))


def named_like(original: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    function.__name__ = original.__name__
    return function


def euclidean_limit(clip: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> float | None:
    """The norm to which a call of one of torch's clipping functions clips, or None if it clips in another way."""
    is_by_type = clip.__name__ == "clip_grad_norm_"
    norm_type = (args[1] if len(args) > 1 else kwargs.get("norm_type", 2)) if is_by_type else 2
    if "norm" not in clip.__name__ or norm_type != 2:
        return None
    return float(args[0] if args else kwargs["max_norm"])
