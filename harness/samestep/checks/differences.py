"""Where two runs that should be equal first differ, as findings of `parity`. Other checks relabel them."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Iterator

from samestep.checks.bounds import Bounds
from samestep.checks.gaps import Gap, norm, norm_names, step_gaps, tensor_gaps, updates
from samestep.checks.patterns import constant_factor
from samestep.checks.run import FinishedRun
from samestep.records.finding import Finding
from samestep.records.job import Job


def differences(run: FinishedRun, reference: FinishedRun, bounds: Bounds, name: str) -> list[Finding]:
    """Return what differs in the first step that differs. Later steps only inherit that difference."""
    if start := different_start(run, reference, name):
        return [start]
    for step in range(1, run.job.steps + 1):
        if inputs := different_inputs(run, reference, step, name):
            return [inputs]
        if findings := beyond_bounds(step_gaps(run, reference, step, bounds), f"in {name}", run.job):
            return _with_clipping_named(findings, run, reference, step)
    return []


def different_inputs(run: FinishedRun, reference: FinishedRun, step: int, name: str) -> Finding | None:
    """A step's rows and its learning rate do not depend on the numbers of the steps before it."""
    return _different_rows(run, reference, step, name) or _different_rate(run, reference, step, name)


def not_training(run: FinishedRun) -> Iterator[Finding]:
    """Yield the faults that show without a reference, and would make any comparison meaningless."""
    for trace in run.traces:
        if len(trace.steps) != run.job.steps:
            message = f"{len(trace.steps)} steps were taken instead of {run.job.steps}"
            yield Finding("parity", message, kind="steps", rank=trace.rank)
            return
    for step in range(1, run.job.steps + 1):
        for trace in run.traces:
            observed, weights = trace.steps[step - 1], run.tensors("weights", step, trace.rank)
            if observed.loss is None:
                yield Finding("parity", "no loss was reported", kind="no loss", rank=trace.rank, step=step)
                return
            numbers = {"the loss": observed.loss, "the gradient norm": observed.gradient_squares}
            for what, number in {**numbers, **{name: norm(weight) for name, weight in weights.items()}}.items():
                if not math.isfinite(number):
                    message = f"{what} is {'NaN' if math.isnan(number) else 'infinite'}"
                    yield Finding("parity", message, kind="not finite", rank=trace.rank, step=step)
                    return
    is_warming_up = all(step.learning_rate == 0 for step in run.traces[0].steps)
    if not is_warming_up and not any(
        update.any() for step in range(1, run.job.steps + 1) for update in updates(run, step).values()
    ):
        yield Finding("parity", f"no weight moved in {run.job.steps} steps", kind="no movement")


def different_start(run: FinishedRun, reference: FinishedRun, name: str) -> Finding | None:
    own, expected = run.tensors("weights", 0), reference.tensors("weights", 0)
    shapes = [{(key, tensor.shape) for key, tensor in side.items()} for side in (own, expected)]
    if odd := shapes[0] ^ shapes[1]:
        key, shape = min(odd)
        side = "here" if (key, shape) in shapes[0] else f"in {name}"
        return Finding("parity", f"{key} with shape {list(shape)} is trained only {side}", kind="trained parameters")
    # Modes that keep 16-bit weights round a freshly drawn adapter.
    rounding = {"fp32": 0.0, "fp16": 2.0**-11, "bf16": 2.0**-8}[run.job.precision]
    findings = beyond_bounds(tensor_gaps("starting value", 0, own, expected, rounding), f"in {name}", run.job)
    return findings[0] if findings else None


def _different_rows(run: FinishedRun, reference: FinishedRun, step: int, name: str) -> Finding | None:
    unit, sides = "rows", [side.rows(step) for side in (run, reference)]
    if run.job.layout.mesh.context > 1:  # each rank has pieces of rows
        unit, sides = "tokens", [" ".join(rows).split() for rows in sides]
    own, expected = map(Counter, sides)
    if own == expected:
        return None
    message = (
        f"the data differs: {(own - expected).total()} of this run's {own.total()} {unit} are not among "
        f"the {expected.total()} in {name}"
    )
    return Finding("parity", message, kind="data", step=step)


def _different_rate(run: FinishedRun, reference: FinishedRun, step: int, name: str) -> Finding | None:
    expected = reference.traces[0].steps[step - 1].learning_rate
    for trace in run.traces:
        rate = trace.steps[step - 1].learning_rate
        if rate is not None and expected is not None and not math.isclose(rate, expected, rel_tol=1e-6):
            message = f"the learning rate is {rate:.7g}, against {expected:.7g} in {name}"
            numbers = {"value": rate, "reference": expected}
            return Finding("parity", message, kind="learning rate", rank=trace.rank or None, step=step, numbers=numbers)
    return None


def _with_clipping_named(findings: list[Finding], run: FinishedRun, reference: FinishedRun, step: int) -> list[Finding]:
    """Where both sides had the same gradient and one of them clipped it otherwise, say so first."""
    after, before = norm_names(run)
    was_measured = any(side.traces[0].steps[step - 1].unclipped_norm is not None for side in (run, reference))
    if not was_measured or findings[0].kind != after or any(finding.kind == before for finding in findings):
        return findings
    message = f"the same gradient is clipped differently: {findings[0].message}"
    return [dataclasses.replace(findings[0], message=message), *findings[1:]]


def beyond_bounds(gaps: Iterable[Gap], where: str, job: Job) -> list[Finding]:
    """Return one finding for each quantity that is beyond its bound, naming one such parameter."""
    beyond: dict[str, list[Gap]] = {}
    for gap in gaps:
        if not gap.is_within_bound:
            beyond.setdefault(gap.quantity, []).append(gap)
    sizes = job.grad_accum, job.layout.data_parallel_size
    named = [(_telling(group), len(group) - 1) for group in beyond.values()]
    return [gap_finding(gap, where, others, constant_factor(gap, *sizes)) for gap, others in named]


def _telling(gaps: list[Gap]) -> Gap:
    """The first, unless another stands out. Clipping passes a little of one parameter's fault on to all."""
    return next((gap for gap in gaps if gap.gap * gaps[0].bound > 10 * gaps[0].gap * gap.bound), gaps[0])


def gap_finding(gap: Gap, where: str, others: int = 0, pattern: str | None = None) -> Finding:
    subject = f"the {gap.quantity} of {gap.parameter} has norm" if gap.parameter else f"the {gap.quantity} is"
    return Finding(
        "parity",
        f"{subject} {gap.value:.7g}, against {gap.expected:.7g} {where}; "
        f"they differ by {gap.gap:.2g} and the bound is {gap.bound:.2g}" + (f"; it is {pattern}" if pattern else ""),
        kind=gap.quantity,
        step=gap.step,
        details=(("also", f"{others} more parameters"),) if others else (),
        numbers=gap.numbers,
    )
