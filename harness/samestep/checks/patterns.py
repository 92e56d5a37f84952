"""Recognising the usual shapes of a fault, so that a finding can name them."""

from __future__ import annotations

import math

from samestep.checks.gaps import Gap

#: Loose enough for 16-bit runs, and for micro-batches that hold unequal numbers of tokens.
_NEAR = 0.02


def constant_factor(gap: Gap, accumulation: int, replicas: int) -> str | None:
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
