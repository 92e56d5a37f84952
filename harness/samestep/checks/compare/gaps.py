"""Measuring how far one quantity is from that of a reference, and wording that as a finding."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy

from samestep.checks.compare.tensors import Tensors, norm, shown_name
from samestep.records.finding import Finding

#: A parameter whose true gradient is near zero has only noise. Its tolerance follows this share of a typical one.
_NOISE_SHARE = 0.1
#: Loose enough for 16-bit runs, and for micro-batches that hold unequal numbers of tokens.
_NEAR = 0.02
#: One pair of plain runs shows only roughly how far such runs differ, so this many times their gap is allowed.
SPREADS = 10
#: Logged numbers of these names measure the machine or the progress, or count padding in order to estimate work.
OF_THE_MACHINE = re.compile(
    r"time|second|per_sec|speed|throughput|mem(ory)?(_|$)|flos|mfu|(^|_)eps$|^epoch$|input_tokens_seen"
)


@dataclass(frozen=True)
class Gap:
    """The distance between one quantity of a run and that of its reference, with the most that it may be."""

    quantity: str
    step: int
    #: The run's value and the reference's. For tensors, these are the norms.
    value: float
    expected: float
    gap: float
    tolerance: float
    parameter: str | None = None

    @classmethod
    def of_numbers(cls, quantity: str, step: int, value: float, expected: float, tolerance: float) -> Gap:
        return cls(quantity, step, value, expected, abs(value - expected), tolerance)

    @property
    def numbers(self) -> dict[str, float]:
        return {"value": self.value, "reference": self.expected, "gap": self.gap, "bound": self.tolerance}

    @property
    def is_tolerated(self) -> bool:
        return self.gap <= self.tolerance  # false for NaN


def tensor_gaps(
    quantity: str,
    step: int,
    values: Tensors,
    expected: Tensors,
    relative: float,
    floors: Mapping[str, float] | None = None,
) -> Iterator[Gap]:
    """Yield one gap per parameter. A tensor that one side lacks counts as zero, and `floors` widen the tolerances."""
    sizes = {name: norm(tensor) for name, tensor in expected.items()}
    elements = sum(tensor.size for tensor in expected.values())
    typical = math.hypot(*sizes.values()) / math.sqrt(max(elements, 1))
    for name in {**expected, **values}:
        value = values[name] if name in values else numpy.zeros_like(expected[name])
        tolerance = relative * max(sizes.get(name, 0.0), _NOISE_SHARE * typical * math.sqrt(value.size))
        tolerance += floors.get(name, 0.0) if floors else 0.0
        yield Gap(
            quantity, step, norm(value), sizes.get(name, 0.0), norm(value - expected.get(name, 0)), tolerance, name
        )


def not_tolerated(gaps: Iterable[Gap]) -> list[Gap]:
    """Return the gaps beyond their tolerance, the worst first, under the names that a user knows."""
    beyond = sorted(
        (gap for gap in gaps if not gap.is_tolerated), key=lambda gap: -gap.gap / (gap.tolerance or gap.gap)
    )
    return [replace(gap, parameter=shown_name(gap.parameter or "")) for gap in beyond]


def gap_finding(gap: Gap, where: str, others: int = 0, pattern: str | None = None) -> Finding:
    subject = f"the {gap.quantity} of {gap.parameter} has norm" if gap.parameter else f"the {gap.quantity} is"
    return Finding(
        "parity",
        f"{subject} {gap.value:.7g}, against {gap.expected:.7g} {where}; "
        f"{'the tensors' if gap.parameter else 'they'} differ by {gap.gap:.2g} and the tolerance is {gap.tolerance:.2g}"
        + (f"; it is {pattern}" if pattern else ""),
        kind=gap.quantity,
        step=gap.step,
        details=(("also", f"{others} more parameters"),) if others else (),
        numbers=gap.numbers,
    )


def constant_factor(gap: Gap, accumulation: int, replicas: int) -> str | None:
    """Describe the ratio of a gap's two values, if that is one of the usual wrong factors."""
    if not gap.value or not gap.expected:
        return None
    candidates = {
        "the accumulation": accumulation,
        "the world size": replicas,
        "the accumulation times the world size": accumulation * replicas if 1 not in (accumulation, replicas) else 1,
    }
    for direction, factor in (("too large", gap.value / gap.expected), ("too small", gap.expected / gap.value)):
        fitting = {name: k for name, k in candidates.items() if k > 1 and math.isclose(factor, k, rel_tol=_NEAR)}
        if fitting:
            return f"{direction} by a constant factor of {max(fitting.values())}, which is {' and '.join(fitting)}"
    return None
