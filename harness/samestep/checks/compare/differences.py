"""Where the steps of a run and of a reference first differ, as findings of `parity`. Other checks relabel them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from samestep.checks.compare.gaps import Gap, constant_factor, gap_finding, not_tolerated, tensor_gaps
from samestep.checks.compare.numbers import StepNumbers
from samestep.checks.compare.tensors import Tensors, distance, is_aligned, norm, total_norm
from samestep.checks.compare.tolerances import Tolerances
from samestep.records.finding import Finding, Kind

#: An optimizer that quantizes its state does so in other blocks for a shard than for a whole tensor.
_QUANTIZED_UPDATE = 0.3
#: The sketches of a large tensor's shards add up to that of the whole only up to this share.
_SKETCH_ROUNDING = 1e-7
Steps = Sequence[StepNumbers]


def differences(steps: Steps, reference: Steps, tolerances: Tolerances, name: str, *, losses: bool) -> list[Finding]:
    """Return what differs in the first step that does: the gradient, else its clipping, and with `losses` the loss."""
    for own, expected in zip(steps, reference, strict=True):
        found = _in_gradient(Kind.GRADIENT, own, own.gradient, expected.gradient, tolerances, name)
        # Loops differ in whether they divide the loss or the gradient, so a whole factor alone is no difference.
        is_same = same_loss(own.loss, expected.loss, tolerances, up_to_a_factor=not found)
        if losses and not is_same and not math.isnan(own.loss + expected.loss):
            gap = Gap.of_numbers(Kind.LOSS, own.number, own.loss, expected.loss, _loss_tolerance(expected, tolerances))
            return [gap_finding(gap, f"in {name}", 0, _pattern(gap, own)), *found]
        found = found if losses else found[-1:]
        if not found and (found := _in_clipping(own, expected, tolerances, name)[-1:]):
            found = [replace(found[0], message=f"the same gradient is clipped differently: {found[0].message}")]
        if found:
            shown = [] if math.isnan(own.loss) else [("loss", f"{own.loss:.7g}, against {expected.loss:.7g}")]
            return [replace(found[0], details=(*found[0].details, *shown)), *found[1:]]
    return []


def _in_clipping(own: StepNumbers, expected: StepNumbers, tolerances: Tolerances, name: str) -> list[Finding]:
    # DeepSpeed clips by its own config, which a reference without DeepSpeed does not have.
    is_unclipped = expected.ranks[0].clip_norm in (None, math.inf) and not distance(expected.gradient, expected.applied)
    is_engines = is_unclipped and own.ranks[0].engine_clips
    applied = expected.clipped_to(own.ranks[0].clip_norm, own) if is_engines else expected.applied
    return _in_gradient(Kind.CLIPPED_GRADIENT, own, own.applied, applied, tolerances, name)


def _in_gradient(
    quantity: str, own: StepNumbers, value: Tensors, target: Tensors, tolerances: Tolerances, name: str
) -> list[Finding]:
    """Return the gap of the norm, and that of the worst parameter unless the difference is mostly a factor."""
    size, expected = total_norm(value), total_norm(target)
    whole = Gap.of_numbers(f"{quantity} norm", own.number, size, expected, tolerances.gradient_norm * expected)
    findings = []
    if not whole.is_tolerated:
        findings.append(
            gap_finding(whole, f"in {name}", 0, _pattern(whole, own) if is_aligned(value, target) else None)
        )
        if whole.gap > 0.5 * distance(value, target):
            return findings
    if gaps := not_tolerated(tensor_gaps(quantity, own.number, value, target, tolerances.parameter, tolerances.noise)):
        pattern = _pattern(gaps[0], own) if is_aligned(value, target) else None
        findings.append(gap_finding(gaps[0], f"in {name}", len(gaps) - 1, pattern))
    return findings


def _pattern(gap: Gap, step: StepNumbers) -> str | None:
    return constant_factor(gap, max(step.ranks[0].batches, len(step.ranks[0].micro_batches), 1), len(step.ranks))


def _loss_tolerance(expected: StepNumbers, tolerances: Tolerances) -> float:
    return tolerances.loss * max(1.0, abs(expected.loss))


def update_gaps(own: StepNumbers, expected: StepNumbers, tolerances: Tolerances) -> list[Gap]:
    """Both optimizers were handed the same gradient and settings, so no noise in the gradient is magnified."""
    names = own.applied.keys() & own.update.keys() & expected.update.keys()
    floors = {name: tolerances.rounding * norm(own.weights[name] + own.update[name]) for name in names}
    share = max(tolerances.parameter, _QUANTIZED_UPDATE) if own.ranks[0].rounds_state else tolerances.parameter
    update, target = ({name: side.update[name] for name in sorted(names)} for side in (own, expected))
    return list(tensor_gaps(Kind.UPDATE, own.number, update, target, share, floors))


def update_difference(steps: Steps, reference: Steps, tolerances: Tolerances, name: str) -> list[Finding]:
    for own, expected in zip(steps, reference, strict=True):
        if gaps := not_tolerated(update_gaps(own, expected, tolerances)):
            finding = gap_finding(gaps[0], f"in {name}", len(gaps) - 1, constant_factor(gaps[0], 1, len(own.ranks)))
            return [
                replace(finding, message=f"the optimizer makes another update of the same gradient: {finding.message}")
            ]
    return []


def start_difference(own: Tensors, expected: Tensors, rounding: float, name: str) -> list[Finding]:
    """Hold the weights that a run began with against those that another loaded by itself."""
    shared = [key for key in own if key in expected and own[key].shape == expected[key].shape]
    sides = ({key: side[key] for key in shared} for side in (own, expected))
    gaps = not_tolerated(tensor_gaps(Kind.STARTING_VALUE, 0, next(sides), next(sides), max(rounding, _SKETCH_ROUNDING)))
    return [gap_finding(gap, f"in {name}", len(gaps) - 1) for gap in gaps[:1]]


def same_loss(loss: float, expected: float, tolerances: Tolerances, *, up_to_a_factor: bool = True) -> bool:
    if math.isnan(loss) or math.isnan(expected):
        return up_to_a_factor  # a loss that was not seen
    small, large = sorted((loss, expected), key=abs)
    factor = max(round(large / small), 1) if small and up_to_a_factor else 1
    return abs(large - factor * small) <= tolerances.loss * max(1.0, abs(large))


def largest_gap(steps: Steps, reference: Steps, quantity: str = "gradient") -> float:
    """Return the largest distance between two runs' gradients, as a share of the reference's."""
    pairs = [(getattr(own, quantity), getattr(other, quantity)) for own, other in zip(steps, reference, strict=True)]
    return max(distance(own, other) / (total_norm(other) or total_norm(own) or 1.0) for own, other in pairs)
