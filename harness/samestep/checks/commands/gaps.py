"""Where the steps of a command and of a reference first differ."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence

from samestep.checks.bounds import Bounds
from samestep.checks.commands.steps import StepNumbers, distance, is_aligned, shown_name, total_norm
from samestep.checks.differences import gap_finding
from samestep.checks.gaps import Gap, norm, tensor_gaps
from samestep.checks.patterns import constant_factor
from samestep.checks.run import Tensors
from samestep.records.finding import Finding

#: An update is read off the stored weights, and so carries their rounding, in fp32 and in 16 bits.
_ROUNDING = {False: 2.0**-22, True: 2.0**-7}
#: An optimizer that quantizes its state does so in other blocks for a shard than for a whole tensor.
_QUANTIZED_UPDATE = 0.3


def first_difference(
    steps: Sequence[StepNumbers], reference: Sequence[StepNumbers], bounds: Bounds, name: str, *, losses: bool = False
) -> Finding | None:
    """Return the first difference: in the gradient, else in its clipping or, with `losses`, in the loss."""
    for own, expected in zip(steps, reference, strict=True):
        accumulation, ranks = max(own.facts[0].batches, len(own.facts[0].micro_batches), 1), len(own.losses)
        limit = own.facts[0].clip_norm
        # DeepSpeed clips by its own config, which a reference without DeepSpeed does not have.
        is_unclipped = expected.facts[0].clip_norm in (None, math.inf) and not distance(
            expected.gradient, expected.applied
        )
        applied = expected.clipped_to(limit, own) if is_unclipped and own.facts[0].engine_clips else expected.applied
        pairs = [("gradient", own.gradient, expected.gradient), ("clipped gradient", own.applied, applied)]
        for quantity, value, target in pairs:
            if gaps := _gradient_gaps(quantity, own.number, value, target, bounds):
                is_factor = is_aligned(value, target)
                pattern = constant_factor(gaps[0], accumulation, ranks) if is_factor else None
                finding = gap_finding(gaps[0], f"in {name}", len(gaps) - 1, pattern)
                shown = [] if math.isnan(own.loss) else [("loss", f"{own.loss:.7g}, against {expected.loss:.7g}")]
                return dataclasses.replace(finding, details=(*finding.details, *shown))
        if losses and not same_loss(own.loss, expected.loss, bounds):
            bound = bounds.loss * max(1.0, abs(expected.loss))
            return gap_finding(
                Gap("loss", own.number, own.loss, expected.loss, abs(own.loss - expected.loss), bound), f"in {name}"
            )
    return None


def update_gaps(own: StepNumbers, expected: StepNumbers, bounds: Bounds) -> list[Gap]:
    """Both optimizers were handed the same gradient and settings, so no noise in the gradient is magnified."""
    names = own.applied.keys() & own.update.keys() & expected.update.keys()
    floors = {name: _ROUNDING[bounds.is_for_16_bits] * norm(own.weights[name]) for name in names}
    share = max(bounds.update, _QUANTIZED_UPDATE) if own.facts[0].rounds_state else bounds.update
    update, target = ({name: side.update[name] for name in sorted(names)} for side in (own, expected))
    return list(tensor_gaps("update", own.number, update, target, share, floors))


def update_difference(steps: Sequence[StepNumbers], reference: Sequence[StepNumbers], bounds: Bounds) -> Finding | None:
    for own, expected in zip(steps, reference, strict=True):
        if gaps := _beyond_bounds(update_gaps(own, expected, bounds)):
            finding = gap_finding(
                gaps[0], "in one process", len(gaps) - 1, constant_factor(gaps[0], 1, len(own.losses))
            )
            message = f"the optimizer makes another update of the same gradient: {finding.message}"
            return dataclasses.replace(finding, message=message)
    return None


def same_loss(loss: float, expected: float, bounds: Bounds, *, up_to_a_factor: bool = True) -> bool:
    """Loops differ in whether they divide the loss or the gradient, so a whole factor alone is no difference."""
    if math.isnan(loss) or math.isnan(expected):
        return up_to_a_factor  # a loss that was not seen
    small, large = sorted((loss, expected), key=abs)
    factor = max(round(large / small), 1) if small and up_to_a_factor else 1
    return abs(large - factor * small) <= bounds.loss * max(1.0, abs(large))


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
    gaps = _beyond_bounds(tensor_gaps(quantity, step, value, target, bounds.update))
    return gaps or ([] if whole.is_within_bound else [whole])


def _beyond_bounds(gaps: Iterable[Gap]) -> list[Gap]:
    """The worst first, under the names that a user knows."""
    beyond = sorted((gap for gap in gaps if not gap.is_within_bound), key=lambda gap: -gap.gap / (gap.bound or gap.gap))
    return [dataclasses.replace(gap, parameter=shown_name(gap.parameter or "")) for gap in beyond]
