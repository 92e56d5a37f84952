"""Explaining the findings of a trainer's run, by inspecting it and the run that it was held against."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence

from samestep.checks.bounds import bounds_for
from samestep.checks.explain import lines, stages
from samestep.checks.explain.difference import Difference, Inspected, inspected, ratio_of
from samestep.checks.gaps import norm, tensor_gaps
from samestep.checks.run import FinishedRun, Tensors
from samestep.records.finding import Finding, Side
from samestep.records.job import Job

Execute = Callable[[Job], FinishedRun]


@dataclasses.dataclass(frozen=True)
class Named:
    """A run, what a message calls it, and how to run it again. Without `execute`, it is not inspected."""

    name: str
    run: FinishedRun
    execute: Execute | None

    def again(self) -> FinishedRun | None:
        return inspected(self.execute, self.run.job) if self.execute else None


def own_faults(findings: Sequence[Finding], run: FinishedRun, execute: Execute, side: Side = "run") -> list[Finding]:
    """Place the faults that a run shows without a reference."""
    explained = []
    for finding in findings:
        has_line = finding.kind in ("ranks", "not finite", "frozen weights") and finding.step
        again = inspected(execute, run.job, "nan" if finding.kind == "not finite" else "numbers") if has_line else None
        explained.append(stages.within_one_run(finding, Inspected.of("this run", [again])))
    return stages.blamed(explained, side, f"{'this run' if side == 'run' else 'the reference'}: {stages.SELF_EVIDENT}")


def differing(findings: Sequence[Finding], wrong: Named, right: Named) -> list[Finding]:
    """Place the findings of one call of `differences`."""
    if (stage := stages.stage_of_kind(findings[0])) and findings[0].kind != "learning rate":
        return [stages.placed(finding, stage) for finding in findings]
    step, runs = findings[0].step or 1, (wrong.again(), right.again())
    difference = difference_between(wrong.run, right.run, step)
    own, expected = (_unclipped_gradient(run, step) for run in runs)
    if own and {name: value.shape for name, value in own.items()} == {n: value.shape for n, value in expected.items()}:
        gaps = tensor_gaps("gradient", step, own, expected, bounds_for(wrong.run.job).update)
        difference = dataclasses.replace(
            difference,
            in_gradient=difference.in_gradient or not all(gap.is_within_bound for gap in gaps),
            parameter_ratios={name: ratio_of(norm(own[name]), norm(expected[name])) for name in own},
        )
    elif step == 1 and wrong.execute and wrong.run.job.has_smooth_updates and not difference.in_clipping:
        # Shards cannot be compared by name, but a first update depends on nothing but the gradient.
        difference = dataclasses.replace(difference, in_gradient=True)
    return stages.between(findings, Inspected.of(wrong.name, runs[:1]), Inspected.of(right.name, runs[1:]), difference)


def miscounted(finding: Finding, wrong: Named, right: Named, ratio: float) -> Finding:
    """Place a finding which says that a loss, or a term of it, is wrong by `ratio`."""
    own, other = (Inspected.of(side.name, [side.again()]) for side in (wrong, right))
    return stages.placed(finding, "loss", lines.in_loss(own, other, finding.step or 1, ratio))


def misreported(findings: Sequence[Finding], wrong: Named, right: Named) -> list[Finding]:
    """Place findings about logged numbers. The training agrees, so a number is scaled or gathered wrongly."""
    own, other = (Inspected.of(side.name, [side.again()]) for side in (wrong, right))
    explained = []
    for finding in findings:
        value, expected = finding.numbers["value"], finding.numbers["reference"]
        is_count = value.is_integer() and expected.is_integer()  # it may be off by the same factor as a loss by chance
        cause = None if is_count else lines.in_logged_number(own, other, ratio_of(value, expected))
        explained.append(stages.placed(finding, "loss" if cause else "reduction", cause))
    return explained


def difference_between(wrong: FinishedRun, right: FinishedRun, step: int) -> Difference:
    bounds = bounds_for(wrong.job)
    ratio = ratio_of(wrong.unclipped_norm(step), right.unclipped_norm(step))
    loss, expected = (side.curves.loss[step - 1] for side in (wrong, right))
    return Difference(
        step,
        ratio,
        parameter_ratios={},
        in_loss=abs(loss - expected) > bounds.loss * max(1.0, abs(expected)),
        in_gradient=abs(ratio - 1) > bounds.gradient_norm,
        in_clipping=not math.isclose(wrong.applied_norm(step), right.applied_norm(step), rel_tol=bounds.gradient_norm),
        bound=bounds.gradient_norm,
        splits_modules=wrong.job.layout.mesh.tensor > 1,
    )


def _unclipped_gradient(run: FinishedRun | None, step: int) -> Tensors:
    """By name, in the order of the model's modules."""
    if run is None:
        return {}
    gradient, scale = run.tensors("applied_gradient", step), ratio_of(run.unclipped_norm(step), run.applied_norm(step))
    order = list(run.traces[0].inspection[0].modules) if run.traces[0].inspection else []
    places = {module: index for index, module in enumerate(order)}
    names = sorted(gradient, key=lambda name: places.get(name.rpartition(".")[0], -1))
    return {name: gradient[name] * scale for name in names}
