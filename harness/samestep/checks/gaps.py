"""Measuring how far two runs are apart."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy
from numpy.typing import NDArray

from samestep.checks.bounds import Bounds
from samestep.checks.run import FinishedRun, Tensors

#: A parameter whose true gradient is near zero moves by noise alone. Its bound follows this share of a typical update.
_NOISE_SHARE = 0.1
#: Logged numbers of these names measure the machine, or count padding in order to estimate its work.
OF_THE_MACHINE = re.compile(r"time|second|per_sec|speed|throughput|mem(ory)?(_|$)|flos|mfu|(^|_)eps$")


@dataclass(frozen=True)
class Gap:
    """The distance between one quantity of a run and that of its reference, with the bound that it is held to."""

    quantity: str
    step: int
    #: The run's value and the reference's. For tensors, these are the norms.
    value: float
    expected: float
    gap: float
    bound: float
    parameter: str | None = None

    @property
    def numbers(self) -> dict[str, float]:
        return {"value": self.value, "reference": self.expected, "gap": self.gap, "bound": self.bound}

    @property
    def is_within_bound(self) -> bool:
        return self.gap <= self.bound  # false for NaN


def norm(tensor: NDArray[numpy.floating]) -> float:
    return math.sqrt(float(numpy.square(tensor).sum()))


def step_gaps(run: FinishedRun, reference: FinishedRun, step: int, bounds: Bounds) -> Iterator[Gap]:
    loss, expected = run.curves.loss[step - 1], reference.curves.loss[step - 1]
    yield Gap("loss", step, loss, expected, abs(loss - expected), bounds.loss * max(1.0, abs(expected)))
    yield from _norm_gaps(run, reference, step, bounds)
    if not run.job.has_smooth_updates:
        return  # the next step's loss and gradient still show what the update did
    # An update is read off the stored weights, so it carries each side's rounding of them.
    rounding = run.traces[0].weight_rounding + reference.traces[0].weight_rounding
    floors = {name: rounding * norm(weight) for name, weight in reference.tensors("weights", step).items()}
    yield from tensor_gaps("update", step, updates(run, step), updates(reference, step), bounds.update, floors)


def norm_names(run: FinishedRun) -> tuple[str, str]:
    """What the norm after clipping is called, and the one before it."""
    return ("gradient norm", "norm before clipping") if run.sets_clipping else ("clipped norm", "gradient norm")


def _norm_gaps(run: FinishedRun, reference: FinishedRun, step: int, bounds: Bounds) -> Iterator[Gap]:
    applied = run.applied_norm(step), reference.applied_norm(step)
    before, expected_before = (side.traces[0].steps[step - 1].unclipped_norm for side in (run, reference))
    if before is None and expected_before is None:
        norms = {"gradient norm": applied}
    else:
        # A side that reports no norm has not clipped.
        unclipped = applied[0] if before is None else before, applied[1] if expected_before is None else expected_before
        names = norm_names(run)
        norms = dict(sorted(zip(names, (applied, unclipped), strict=True), key=lambda item: item[0] != "gradient norm"))
        if run.job.layout.mode.zero_stage and run.job.layout.mesh.tensor > 1:
            del norms[names[0]]  # a flat partition mixes split parameters with those that several ranks have
    for name, (size, expected) in norms.items():
        yield Gap(name, step, size, expected, abs(size - expected), bounds.gradient_norm * expected)


def updates(run: FinishedRun, step: int) -> Tensors:
    before, after = run.tensors("weights", step - 1), run.tensors("weights", step)
    return {name: after[name] - before[name] for name in after if name in before}


def tensor_gaps(
    quantity: str,
    step: int,
    values: Tensors,
    expected: Tensors,
    relative: float,
    floors: Mapping[str, float] | None = None,
) -> Iterator[Gap]:
    """Yield one gap per parameter. A tensor that one side lacks counts as zero, and `floors` widen the bounds."""
    elements = sum(tensor.size for tensor in expected.values())
    typical = math.sqrt(sum(norm(tensor) ** 2 for tensor in expected.values()) / max(elements, 1))
    for name in {**expected, **values}:
        value = values[name] if name in values else numpy.zeros_like(expected[name])
        target = expected[name] if name in expected else numpy.zeros_like(value)
        bound = relative * max(norm(target), _NOISE_SHARE * typical * math.sqrt(target.size))
        bound += floors.get(name, 0.0) if floors else 0.0
        yield Gap(quantity, step, norm(value), norm(target), norm(value - target), bound, name)
