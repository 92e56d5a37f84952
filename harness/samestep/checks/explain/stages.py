"""The first stage of a step at which two sides part, with the module and the line where they are known."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from samestep.checks.explain import lines
from samestep.checks.explain.inspected import Difference, Inspected, explains, ratio_of
from samestep.checks.explain.lines import Cause
from samestep.records.finding import Finding, Kind, Side, Stage
from samestep.records.inspection import ModuleGap, Parting

#: The kinds of finding that say their stage themselves.
_STAGES: dict[str, Stage] = {
    Kind.DATA: "data",
    **dict.fromkeys((Kind.STARTING_VALUE, Kind.TRAINED_PARAMETERS, Kind.FROZEN_WEIGHTS), "weights"),
    **dict.fromkeys((Kind.LEARNING_RATE, Kind.STEPS), "schedule"),
    Kind.NO_MOVEMENT: "optimizer",
    Kind.RANKS: "reduction",
}
#: A module whose gap is below this share of the gradient's is not its cause.
_NEGLIGIBLE = 0.02
SELF_EVIDENT = "no other run is needed to see this"


def stage_of_kind(finding: Finding) -> Stage | None:
    if finding.kind == Kind.RANKS and not finding.step:
        return "weights"
    return _STAGES.get(finding.kind)


def placed(finding: Finding, stage: Stage | None, cause: Cause | None = None, module: str | None = None) -> Finding:
    finding = dataclasses.replace(finding, stage=stage, module=module)
    if cause is None:
        return finding
    place, details = cause.place, (("why", f"this line {cause.why}"), *finding.details)
    return dataclasses.replace(
        finding, location=place.location, source=place.source, function=place.function, details=details
    )


def blamed(findings: Sequence[Finding], side: Side, words: str) -> list[Finding]:
    """The findings with their side. `words` say who is wrong, and how that is known."""
    return [dataclasses.replace(f, side=side, details=(*f.details, ("wrong", words))) for f in findings]


def within_one_run(finding: Finding, run: Inspected) -> Finding:
    """Place a fault that needed no reference to be seen."""
    step, stage = finding.step or 1, stage_of_kind(finding)
    if finding.kind == Kind.NOT_FINITE:
        # A reduction spreads one rank's NaN to all, so the rank that made it earliest is the one that counts.
        for seen in sorted(filter(lines.making_nan, run.at(step)), key=lambda rank: rank.nan_in_backward):
            stage = "backward" if seen.nan_in_backward else "forward" if seen.nan_module is not None else "loss"
            return placed(finding, stage, lines.making_nan(seen), seen.nan_module or None)
        return finding
    if finding.kind == Kind.FROZEN_WEIGHTS:
        return placed(finding, stage, lines.writing_weights(run))
    if stage == "schedule":
        return placed(finding, stage, lines.in_schedule(run, Inspected("")))
    return placed(finding, stage or "reduction", lines.in_reduction(run, step) if stage == "reduction" else None)


def between(findings: Sequence[Finding], wrong: Inspected, right: Inspected, difference: Difference) -> list[Finding]:
    """Place the findings of one difference. They share their cause, which the first of them draws."""
    bound = max(2 * difference.tolerance, _NEGLIGIBLE * min(abs(difference.ratio - 1), 1))
    modules = [] if difference.splits_modules else _module_ratios(wrong, right, difference.step)
    where = _first_stage(findings[0], wrong, right, difference, modules, bound)
    first, *others = (placed(finding, *where) for finding in findings)
    if wrong.at(difference.step) and right.at(difference.step):
        gaps = (ModuleGap(name, abs(forward - 1), abs(backward - 1)) for name, forward, backward in modules)
        factors = (tuple(side.at(difference.step)[0].factors) for side in (wrong, right))
        first = dataclasses.replace(first, parting=Parting((wrong.name, right.name), (*factors,), (*gaps,), bound))
    return [first, *others]


def _first_stage(
    finding: Finding,
    wrong: Inspected,
    right: Inspected,
    difference: Difference,
    modules: list[tuple[str, float, float]],
    bound: float,
) -> tuple[Stage, Cause | None, str | None]:
    step, ratio = difference.step, difference.ratio
    if stage := stage_of_kind(finding):
        return stage, lines.in_schedule(wrong, right) if stage == "schedule" else None, None
    if not difference.in_loss and not difference.in_gradient:
        if difference.in_clipping:
            return "clipping", lines.in_clipping(wrong, right, step), None
        return "optimizer", None, None
    # Layers such as batch norm differ between batch sizes by right, but not by one factor for every parameter.
    each = difference.parameter_ratios.values()
    is_factor = abs(ratio - 1) > 0.25 and 2 * sum(explains(own, ratio) for own in each) > len(each)
    if not is_factor and (name := next((name for name, forward, _ in modules if abs(forward - 1) > bound), None)):
        return "forward", None, name
    # A loop may scale its loss and make up for that in the gradient, so only a ratio that lasts counts.
    at_loss = modules[-1][2] if modules else 1.0
    if difference.in_loss or (abs(at_loss - 1) > bound and (explains(at_loss, ratio) or not is_factor)):
        is_scaled = difference.in_gradient and not difference.turns
        return "loss", lines.in_loss(wrong, right, step, ratio) if is_scaled else None, None
    if is_factor and not modules and (cause := lines.for_other_accumulation(wrong, right, step, ratio)):
        return "loss", cause, None
    cause = lines.in_gradient(wrong, right, difference)
    if name := next(
        (name for name, _, backward in modules[::-1] if abs(ratio_of(backward, at_loss) - 1) > bound), None
    ):
        return "backward", cause, name
    hooks = [call.place for call in wrong.calls(step, "scales in backward")]
    if cause and cause.place in hooks and not wrong.calls(None, "replaces the reduction"):
        off = [name for name, own in difference.parameter_ratios.items() if abs(own - 1) > 10 * difference.tolerance]
        return "backward", cause, off[-1].rpartition(".")[0] if off else None
    return "reduction", cause, None


def _module_ratios(wrong: Inspected, right: Inspected, step: int) -> list[tuple[str, float, float]]:
    """For each module that both sides ran on the same positions, the ratios of its outputs and of their gradients."""

    def totals(side: Inspected, name: str) -> tuple[int, float, float]:
        sums = [rank.modules[name] for rank in side.at(step) if name in rank.modules]
        outputs, gradients = sum(s.output_squares for s in sums), sum(s.gradient_squares for s in sums)
        # The ranks' gradients are averaged later, so each is as many times too large here.
        return sum(s.positions for s in sums), math.sqrt(outputs), math.sqrt(gradients) / len(side.ranks)

    names = wrong.at(step)[0].modules if wrong.at(step) and right.at(step) else ()
    pairs = ((name, totals(wrong, name), totals(right, name)) for name in names)
    return [
        (name, ratio_of(own[1], other[1]), ratio_of(own[2], other[2]))
        for name, own, other in pairs
        if own[0] == other[0] > 0
    ]
