"""The line that causes a difference. Each rule names one only where a single line accounts for it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from samestep.checks.explain.inspected import Difference, Inspected, explains
from samestep.records.inspection import Call, Factor, InspectedStep, Place

#: Rounding a gradient to 16 bits moves its norm by less than this share.
_ROUNDING = 0.01


@dataclass(frozen=True)
class Cause:
    """A line, and what it does."""

    place: Place
    why: str


def in_loss(wrong: Inspected, right: Inspected, step: int, ratio: float) -> Cause | None:
    if not wrong.at(step) or not right.at(step):
        return None
    own, other = wrong.at(step)[0], right.at(step)[0]
    ranks, micro_batches = len(wrong.ranks), own.backward_passes
    extra = [f for f in _without_partner(own.factors, other.factors) if explains(f.value, ratio)]
    if extra:
        return _single((f.place, f"scales the loss by {_in_words(f.value)}, unlike {right.name}") for f in extra)
    lacking = [f for f in _without_partner(other.factors, own.factors) if ratio and explains(f.value, 1 / ratio)]
    if cause := _single((f.place, f"scales the loss by {_in_words(f.value)} only in {right.name}") for f in lacking):
        return cause
    if hook := _scaling(wrong, right, step, [ratio]):
        return hook
    if counts := [factor for factor in own.factors if factor.kind == "count" and factor.value]:
        is_same = any(_is_close(counts[0].value, factor.value) for factor in other.factors)
        if is_same and ranks > 1 and explains(1 / ranks, ratio):
            return None  # the count is right, and nothing makes up for the ranks' average
        words = "gives the count of {:.6g} that the loss is divided by"
        return _single((count.origin or count.place, words.format(1 / (count.value or 1))) for count in counts)
    for due in (factor.value for factor in other.factors if factor.value and factor.value < 1):
        # A count that was turned into a Python number looks like any constant.
        others = [f for f in _without_partner(own.factors, other.factors) if f.value and explains(f.value / due, ratio)]
        if cause := _single(
            (f.place, f"divides the loss by {1 / (f.value or 1):.6g}, and not by {1 / due:.6g}") for f in others
        ):
            return cause
    means = [factor for factor in own.factors if factor.kind == "mean"]
    if micro_batches > 1 and explains(micro_batches, ratio):
        words = f"adds up the gradients of {micro_batches} micro-batches, and nothing divides by their number"
        return _single((call.place, words) for call in wrong.calls(step, "backward"))
    if explains(micro_batches * ranks, ratio):
        return _single((mean.place, "takes a mean over one micro-batch, where the step's is due") for mean in means)
    return None


def for_other_accumulation(wrong: Inspected, right: Inspected, step: int, ratio: float) -> Cause | None:
    """One line divides both sides' losses alike, although they take different numbers of micro-batches."""
    if not wrong.at(step) or not right.at(step):
        return None
    own, due = wrong.at(step)[0], right.at(step)[0].backward_passes
    if not due or not explains(own.backward_passes / due, ratio):
        return None
    words = f"divides the loss by {due}, although a rank takes {own.backward_passes} micro-batches"
    constants = [factor for factor in own.factors if factor.kind == "constant" and factor.value]
    by_line = {one.place: math.prod(f.value or 1 for f in constants if f.place == one.place) for one in constants}
    return _single((place, words) for place, value in by_line.items() if _is_close(value, 1 / due))


def in_gradient(wrong: Inspected, right: Inspected, difference: Difference) -> Cause | None:
    step, ratio = difference.step, difference.ratio
    if not right.ranks:
        return None
    if cause := _scaling(wrong, right, step, [ratio]) or _scaling(wrong, right, step, _outliers(difference)):
        return cause
    ranks, scalings = len(wrong.ranks), wrong.calls(step, "scales in backward", "scales after backward")
    if explains(ranks, ratio) and not any(_is_close(call.value, 1 / ranks) for call in scalings):
        words = f"sums the gradient over {ranks} ranks, and nothing divides it"
        return _single((call.place, words) for call in wrong.calls(step, "sums over ranks"))
    if abs(ratio - 1) < _ROUNDING and not right.calls(step, "rounds to 16 bits"):
        return _single(
            (call.place, "rounds the gradient to 16 bits") for call in wrong.calls(step, "rounds to 16 bits")
        )
    return None


def in_clipping(wrong: Inspected, right: Inspected, step: int) -> Cause | None:
    if own := wrong.calls(step, "clips"):
        return _single((call.place, f"clips otherwise than in {right.name}") for call in own)
    calls = right.calls(step, "clips") if wrong.ranks else []
    return _single((call.place, f"clips the gradient only in {right.name}") for call in calls)


def in_schedule(wrong: Inspected, right: Inspected) -> Cause | None:
    counts = {sum(step.scheduler_steps for step in steps[:-1]) for steps in (*wrong.ranks, *right.ranks)}
    calls = wrong.calls(None, "steps a scheduler") if len(counts) > 1 else []
    return _single((call.place, "steps the scheduler more or less often than it should") for call in calls)


def in_reduction(run: Inspected, step: int) -> Cause | None:
    """Why the ranks of one run apply different gradients."""
    words = {
        "skips the reduction": "runs the step's last micro-batch under no_sync, so the gradient is never reduced",
        "bypasses DDP": "calls the model inside its DDP wrapper, so the gradient is never reduced",
        "replaces the reduction": "replaces DDP's reduction by a hook that reduces nothing",
    }
    calls = run.calls(step, "skips the reduction", "bypasses DDP")
    if not calls and not run.calls(step, "sums over ranks"):
        calls = run.calls(None, "replaces the reduction")
    return _single((call.place, words[call.kind]) for call in calls)


def in_logged_number(wrong: Inspected, right: Inspected, ratio: float) -> Cause | None:
    known = {_identity(call) for call in right.calls(None, "scales a number")}
    calls = [c for c in wrong.calls(None, "scales a number") if _identity(c) not in known and explains(c.value, ratio)]
    return _single(
        (c.place, f"scales a number by {_in_words(c.value)}, unlike {right.name}") for c in calls if right.ranks
    )


def writing_weights(run: Inspected) -> Cause | None:
    return _single((call.place, "writes to weights outside an optimizer") for call in run.calls(None, "writes weights"))


def making_nan(rank: InspectedStep) -> Cause | None:
    return _single((call.place, "makes the first NaN") for call in rank.calls if call.kind == "makes NaN")


def _scaling(wrong: Inspected, right: Inspected, step: int, ratios: Sequence[float]) -> Cause | None:
    known = {_identity(call) for call in right.calls(step, "scales in backward", "scales after backward")}
    calls = [c for c in wrong.calls(step, "scales in backward", "scales after backward") if _identity(c) not in known]
    # A division by the world size is the average itself, in a library or beside a sum over the ranks.
    is_by_hand = bool(wrong.calls(step, "sums over ranks"))
    averages = [c for c in calls if _is_close(c.value, 1 / len(wrong.ranks)) and (is_by_hand or not c.place.is_own)]
    calls = [call for call in calls if call not in averages]
    fitting = (call for call in calls if any(explains(call.value, ratio) for ratio in ratios))
    return _single((c.place, f"scales the gradient by {_in_words(c.value)}, unlike {right.name}") for c in fitting)


def _outliers(difference: Difference) -> list[float]:
    """The ratios of the parameters that are off, if the others are not."""
    ratios = difference.parameter_ratios.values()
    off = [ratio for ratio in ratios if abs(ratio - 1) > 10 * difference.tolerance]
    return off if len(off) < len(ratios) and all(math.isclose(ratio, off[0], rel_tol=0.01) for ratio in off) else []


def _without_partner(factors: Sequence[Factor], others: Sequence[Factor]) -> list[Factor]:
    """Each of the other side's factors answers for one of equal value, and first of all for the one on its own line."""
    left, free = [factor for factor in factors if factor.kind == "constant"], list(others)
    for on_same_line in (True, False):
        for factor in list(left):
            equal = (other for other in free if _is_close(factor.value, other.value))
            if partner := next((o for o in equal if not on_same_line or _line(o) == _line(factor)), None):
                left.remove(factor)
                free.remove(partner)
    return left


def _line(factor: Factor) -> str | None:
    return factor.place.source if factor.place else None


def _identity(call: Call) -> tuple[str, str, str]:
    """The same on another release, in which the line has moved."""
    return call.place.location.rpartition(":")[0], call.place.function, f"{call.value:.5g}"


def _is_close(value: float | None, other: float | None) -> bool:
    return value is not None and other is not None and math.isclose(value, other, rel_tol=1e-6)


def _single(candidates: Iterable[tuple[Place | None, str]]) -> Cause | None:
    """The only candidate. Of several, the user's own is taken, since a library's is what every script gets."""
    found = {place: why for place, why in candidates if place}
    own = [place for place in found if place.is_own]
    chosen = own if len(found) > 1 else list(found)
    return Cause(chosen[0], found[chosen[0]]) if len(chosen) == 1 else None


def _in_words(value: float | None) -> str:
    assert value is not None
    whole = Fraction(value).limit_denominator(1024)
    return (
        str(whole) if 1 in (whole.numerator, whole.denominator) and _is_close(float(whole), value) else f"{value:.6g}"
    )
