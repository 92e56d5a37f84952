"""Parts of `parity` for losses that no full batch equals, which are held to what must add up all the same."""

from __future__ import annotations

import dataclasses
import math

from samestep.checks.bounds import bounds_for
from samestep.checks.differences import not_training
from samestep.checks.explain import stages, trainers
from samestep.checks.explain.difference import ratio_of
from samestep.checks.explain.trainers import Named
from samestep.checks.gaps import Gap, norm
from samestep.checks.run import Evidence, FinishedRun, Tensors
from samestep.records.finding import Finding
from samestep.records.job import UNREACHED_NORM

#: A router's term that is counted once more or half as often is off by more than this share of it.
_MISCOUNTED = 0.4


def router_findings(evidence: Evidence) -> list[Finding]:
    """Apart from the router's term, the first loss is that of the full batch. The term must be in it as often."""
    run = evidence.run
    if evidence.reference_kind == run.traces[0].reference:
        return []
    whole = evidence.run_of(run.job.reference("full_batch"))
    if whole.failure or any(not_training(whole)):
        return []
    loss, term = run.curves.loss[0], run.router_loss(1)
    expected = whole.curves.loss[0] - whole.router_loss(1) + term
    bound = max(_MISCOUNTED * abs(term), bounds_for(run.job).loss * max(1.0, abs(expected)))
    gap = Gap("router loss", 1, loss, expected, abs(loss - expected), bound)
    if gap.is_within_bound or not term:
        return []
    message = (
        f"the router's loss is counted {1 + (loss - expected) / term:.2g} times: the loss is {loss:.7g}, "
        f"against {expected:.7g} with the router's {term:.4g} in it once, as in one process"
    )
    finding = Finding("parity", message, kind=gap.quantity, step=1, numbers=gap.numbers)
    return _explained(finding, evidence, run, whole, 1 + (loss - expected) / term)


def window_findings(evidence: Evidence) -> list[Finding]:
    """Steps that share one batch of samples have, on average, the gradient of one step on all of that batch."""
    job, steps = evidence.run.job, evidence.run.traces[0].steps_per_sample
    if steps == 1:
        return []
    job = dataclasses.replace(job.in_one_process(job.grad_accum), task="gradients")
    still = {**job.trainer_args, "learning_rate": 0.0, "max_grad_norm": UNREACHED_NORM}
    job = job.with_settings(trainer_args=still, steps_per_epoch=None)
    apart = evidence.run_of(job.with_settings(steps=steps))
    whole = evidence.run_of(
        job.with_settings(steps=1, batch_size=job.batch_size * steps, grad_accum=job.grad_accum * steps)
    )
    if apart.failure or whole.failure:
        evidence.notes.append("the steps that share their samples could not be held against one larger step")
        return []
    mean: Tensors = {}
    for step in range(1, steps + 1):
        for name, gradient in apart.tensors("applied_gradient", step).items():
            mean[name] = mean.get(name, 0) + gradient / steps
    size, expected = (math.hypot(*map(norm, side.values())) for side in (mean, whole.tensors("applied_gradient", 1)))
    gap = Gap("gradient norm", 1, size, expected, abs(size - expected), bounds_for(job).update * expected)
    if gap.is_within_bound:
        return []
    message = (
        f"the gradient depends on how many steps share their samples: over {steps} such steps, the norm of its mean "
        f"is {size:.7g}, against {expected:.7g} in one step on all of them"
    )
    finding = Finding("parity", message, kind="sampling window", step=1, numbers=gap.numbers)
    return _explained(finding, evidence, apart, whole, ratio_of(size, expected))


def _explained(
    finding: Finding, evidence: Evidence, run: FinishedRun, whole: FinishedRun, ratio: float
) -> list[Finding]:
    sides = Named("this run", run, evidence.execute), Named("one full batch", whole, evidence.execute)
    placed = trainers.miscounted(finding, *sides, ratio)
    return stages.blamed([placed], "run", "this run: one full batch is as plain as a run can be")
