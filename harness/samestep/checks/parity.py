"""`parity`: the run trained what its reference trained, and its ranks agree."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy

from samestep.checks.bounds import Bounds, bounds_for
from samestep.checks.gaps import Gap, norm, step_gaps, tensor_gaps, updates
from samestep.checks.run import Evidence, FinishedRun, Tensors
from samestep.records.finding import Finding


def check(evidence: Evidence) -> list[Finding]:
    run, reference = evidence.run, evidence.reference
    assert reference is not None
    if broken := list(not_training(run)):
        return broken
    findings = list(_inconsistent(run))
    if reference is run:
        return findings
    name = describe_run(reference)
    faults = [reference.ending] if reference.ending else list(not_training(reference)) or list(_inconsistent(reference))
    if faults:
        blamed = [
            dataclasses.replace(fault, message=f"in the reference run ({name}): {fault.message}") for fault in faults
        ]
        return findings or blamed
    return findings + differences(run, reference, bounds_for(run.job), name)


def describe_run(run: FinishedRun) -> str:
    job = run.job
    where = "one process" if job.ranks == 1 else f"{job.parallelism} on {job.ranks} ranks"
    return where + (f" with {job.grad_accum} micro-batches" if job.grad_accum > 1 else "")


def differences(run: FinishedRun, reference: FinishedRun, bounds: Bounds, name: str) -> list[Finding]:
    """What differs in the first step that differs. Later steps only inherit it."""
    if start := _different_start(run, reference, name):
        return [start]
    for step in range(1, run.job.steps + 1):
        if data := _different_rows(run, reference, step, name):
            return [data]
        if findings := _beyond_bounds(step_gaps(run, reference, step, bounds), f"in {name}"):
            return findings
    return []


def not_training(run: FinishedRun) -> Iterator[Finding]:
    """Faults that need no comparison, and would make any comparison meaningless."""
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
    if not any(update.any() for step in range(1, run.job.steps + 1) for update in updates(run, step).values()):
        yield Finding("parity", f"no weight moved in {run.job.steps} steps", kind="no movement")


def _inconsistent(run: FinishedRun) -> Iterator[Finding]:
    for step in range(run.job.steps + 1):
        findings = [*_ranks_apart(run, step), *_gradient_is_not_the_mean(run, step)]
        if findings:
            yield from findings
            return


def _ranks_apart(run: FinishedRun, step: int) -> Iterator[Finding]:
    """Ranks apply the same reduced gradient to the same weights, so the bound is zero."""
    first = run.tensors("weights", step)
    for rank in range(1, run.job.ranks):
        own = run.tensors("weights", step, rank)
        for name in first:
            if name not in own or not numpy.array_equal(own[name], first[name]):
                gap = next(tensor_gaps("weights", step, {name: own.get(name, 0 * first[name])}, {name: first[name]}, 0))
                finding = _finding(gap, "on rank 0")
                yield dataclasses.replace(
                    finding, message=f"ranks disagree: {finding.message}", kind="ranks", rank=rank
                )
                return


def _gradient_is_not_the_mean(run: FinishedRun, step: int) -> list[Finding]:
    """Holds a run that has no simpler equal to what data parallelism means."""
    ranks = range(run.job.ranks)
    local = [run.tensors("local_gradient", step, rank) for rank in ranks]
    mean: Tensors = {}
    for name, gradient in (item for gradients in local for item in gradients.items()):
        mean[name] = mean.get(name, 0) + gradient / len(local)
    size = math.sqrt(sum(norm(gradient) ** 2 for gradient in mean.values()))
    if (limit := run.traces[0].clip_norm) and size > limit:
        mean = {name: gradient * limit / (size + 1e-6) for name, gradient in mean.items()}
    for rank in ranks if mean else ():
        gaps = tensor_gaps(
            "gradient", step, run.tensors("applied_gradient", step, rank), mean, bounds_for(run.job).update
        )
        if findings := _beyond_bounds(gaps, "as the mean of the ranks' own gradients"):
            return [dataclasses.replace(finding, rank=rank) for finding in findings]
    return []


def _different_start(run: FinishedRun, reference: FinishedRun, name: str) -> Finding | None:
    own, expected = run.tensors("weights", 0), reference.tensors("weights", 0)
    shapes = [{(key, tensor.shape) for key, tensor in side.items()} for side in (own, expected)]
    if odd := shapes[0] ^ shapes[1]:
        key, shape = min(odd)
        side = "here" if (key, shape) in shapes[0] else f"in {name}"
        return Finding("parity", f"{key} with shape {list(shape)} is trained only {side}", kind="trained parameters")
    # Modes that keep 16-bit weights round a freshly drawn adapter.
    rounding = {"fp32": 0.0, "fp16": 2.0**-11, "bf16": 2.0**-8}[run.job.precision]
    findings = _beyond_bounds(tensor_gaps("starting value", 0, own, expected, rounding), f"in {name}")
    return findings[0] if findings else None


def _different_rows(run: FinishedRun, reference: FinishedRun, step: int, name: str) -> Finding | None:
    own, expected = Counter(run.rows(step)), Counter(reference.rows(step))
    if own == expected:
        return None
    message = (
        f"the data differs: {(own - expected).total()} of this run's {own.total()} rows are not among "
        f"the {expected.total()} in {name}"
    )
    return Finding("parity", message, kind="data", step=step)


def _beyond_bounds(gaps: Iterable[Gap], where: str) -> list[Finding]:
    """One finding per quantity, for its first parameter that differs."""
    beyond: dict[str, list[Gap]] = {}
    for gap in gaps:
        if not gap.is_within_bound:
            beyond.setdefault(gap.quantity, []).append(gap)
    return [_finding(group[0], where, len(group) - 1) for group in beyond.values()]


def _finding(gap: Gap, where: str, others: int = 0) -> Finding:
    subject = f"the {gap.quantity} of {gap.parameter} has norm" if gap.parameter else f"the {gap.quantity} is"
    return Finding(
        "parity",
        f"{subject} {gap.value:.7g}, against {gap.expected:.7g} {where}; "
        f"they differ by {gap.gap:.2g} and the bound is {gap.bound:.2g}",
        kind=gap.quantity,
        step=gap.step,
        details=(("also", f"{others} more parameters"),) if others else (),
        numbers={"value": gap.value, "reference": gap.expected, "gap": gap.gap, "bound": gap.bound},
    )
