"""Where the steps of a command and of a reference first differ."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from samestep.checks.bounds import Bounds
from samestep.checks.commands.steps import StepNumbers, alignment, distance, shown_name, total_norm
from samestep.checks.differences import gap_finding
from samestep.checks.gaps import Gap, tensor_gaps
from samestep.checks.patterns import constant_factor
from samestep.checks.run import Tensors
from samestep.records.finding import Finding

#: Two gradients whose cosine is above this differ by a factor alone, rounding aside.
_PARALLEL = 0.999


def first_difference(
    steps: Sequence[StepNumbers], reference: Sequence[StepNumbers], bounds: Bounds, name: str, *, clipping: bool = True
) -> Finding | None:
    """The first step's difference in the gradient or, if that agrees, in its clipping or in the loss."""
    for own, expected in zip(steps, reference, strict=True):
        accumulation, ranks = max(own.facts[0].batches, 1), len(own.losses)
        limit = own.facts[0].clip_norm
        # DeepSpeed clips by its own config, which a reference without DeepSpeed does not have.
        is_unclipped = expected.facts[0].clip_norm in (None, math.inf) and not distance(
            expected.gradient, expected.applied
        )
        applied = expected.clipped_to(limit, own) if is_unclipped and own.facts[0].engine_clips else expected.applied
        pairs = [
            ("gradient", own.gradient, expected.gradient),
            *[("clipped gradient", own.applied, applied)] * clipping,
        ]
        for quantity, value, target in pairs:
            if gaps := _gradient_gaps(quantity, own.number, value, target, bounds):
                is_factor = alignment(value, target) > 0.8
                pattern = constant_factor(gaps[0], accumulation, ranks) if is_factor else None
                finding = gap_finding(gaps[0], f"in {name}", len(gaps) - 1, pattern)
                losses = [("loss", f"{own.loss:.7g}, against {expected.loss:.7g}")] * (not math.isnan(own.loss))
                details = (*finding.details, *losses)
                return dataclasses.replace(finding, details=details)
        if not same_loss(own.loss, expected.loss, bounds):
            bound = bounds.loss * max(1.0, abs(expected.loss))
            return gap_finding(
                Gap("loss", own.number, own.loss, expected.loss, abs(own.loss - expected.loss), bound), f"in {name}"
            )
    return None


def same_loss(loss: float, expected: float, bounds: Bounds, *, up_to_a_factor: bool = True) -> bool:
    """Loops differ in whether they divide the loss or the gradient, so a whole factor alone is no difference."""
    if math.isnan(loss) or math.isnan(expected):
        return up_to_a_factor  # a loss that was not seen
    small, large = sorted((loss, expected), key=abs)
    factor = max(round(large / small), 1) if small and up_to_a_factor else 1
    return abs(large - factor * small) <= bounds.loss * max(1.0, abs(large))


def common_factor(
    steps: Sequence[StepNumbers], reference: Sequence[StepNumbers], *, loosely: bool = False
) -> float | None:
    """The factor, other than 1, by which every step's gradient is the reference's.

    `loosely` leaves room for micro-batches whose rows are weighted a little differently.
    """
    pairs = [(own.gradient, expected.gradient) for own, expected in zip(steps, reference, strict=True)]
    pairs = [pair for pair in pairs if total_norm(pair[1])]
    factors = [total_norm(own) / total_norm(expected) for own, expected in pairs]
    least_alignment, slack = (0.8, 0.25) if loosely else (_PARALLEL, 0.02)
    if not factors or min(alignment(*pair) for pair in pairs) < least_alignment:
        return None
    # A step at the end of an epoch may have fewer micro-batches, and so a smaller factor.
    alike = [factor for factor in factors if math.isclose(factor, factors[0], rel_tol=slack)]
    return factors[0] if 2 * len(alike) > len(factors) and not math.isclose(factors[0], 1, rel_tol=slack) else None


def largest_gap(steps: Sequence[StepNumbers], reference: Sequence[StepNumbers], quantity: str = "gradient") -> float:
    """The largest distance between two runs' gradients, as a share of the reference's."""
    pairs = [(getattr(own, quantity), getattr(other, quantity)) for own, other in zip(steps, reference, strict=True)]
    return max(distance(own, other) / (total_norm(other) or total_norm(own) or 1.0) for own, other in pairs)


def _gradient_gaps(quantity: str, step: int, value: Tensors, target: Tensors, bounds: Bounds) -> list[Gap]:
    """The whole gradient's gap where that is mostly a factor, or else those of single parameters, the worst first."""
    size, expected = total_norm(value), total_norm(target)
    whole = Gap(f"{quantity} norm", step, size, expected, abs(size - expected), bounds.gradient_norm * expected)
    if not whole.is_within_bound and whole.gap > 0.5 * distance(value, target):
        return [whole]
    gaps = [gap for gap in tensor_gaps(quantity, step, value, target, bounds.update) if not gap.is_within_bound]
    gaps.sort(key=lambda gap: -gap.gap / (gap.bound or gap.gap))
    return [dataclasses.replace(gap, parameter=shown_name(gap.parameter or "")) for gap in gaps]
