"""`parity`: the run trained what its reference trained, and its ranks agree."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator

import numpy

from samestep.checks import decomposition
from samestep.checks.bounds import bounds_for
from samestep.checks.commands import parity as commands_parity
from samestep.checks.differences import beyond_bounds, differences, gap_finding, not_training
from samestep.checks.explain import sides, stages, trainers
from samestep.checks.explain.trainers import Named
from samestep.checks.gaps import Gap, norm, tensor_gaps
from samestep.checks.run import Evidence, FinishedRun, NotApplicable, NothingToCompare, Tensors
from samestep.records.finding import Finding


def check(evidence: Evidence) -> list[Finding]:
    run = evidence.run
    if broken := list(not_training(run)):
        return trainers.own_faults(broken, run, evidence.execute)
    findings = trainers.own_faults(list(_inconsistent(run)), run, evidence.execute) or decomposition.window_findings(
        evidence
    )
    if why := evidence.why_no_reference:
        if findings:
            return findings
        raise NotApplicable(f"{why}, so no other run equals this one")
    reference = evidence.reference
    if reference is run:
        findings += _frozen_in_own_reference(evidence)
        if not findings and run.job.ranks > 1 and not run.tensors("local_gradient", 1):
            raise NotApplicable(
                "the ranks agree, but no simpler run equals this one, and their own gradients could not be taken, "
                "as under reentrant checkpointing"
            )
        if not findings and not run.tensors("local_gradient", 1):
            raise NothingToCompare("the weights move and stay finite, but no run is simpler than one process")
        return findings
    name, evidence.compared = describe_run(reference), (run, reference)
    if faults := _faults_of(reference, evidence):
        log = ("its log", str(reference.folder.path))
        faults = [dataclasses.replace(fault, details=(*fault.details, log)) for fault in faults]
        blamed = [
            dataclasses.replace(fault, message=f"in the reference run ({name}): {fault.message}") for fault in faults
        ]
        return findings or blamed
    findings += trainers.own_faults(list(_frozen_but_moved(run, reference)), run, evidence.execute)
    apart = differences(run, reference, bounds_for(run.job), name)
    if findings:  # a run that is wrong in itself differs from its reference for that reason
        shared = {key: getattr(findings[0], key) for key in ("side", "stage", "location", "source", "function")}
        return [*findings, *(dataclasses.replace(finding, **shared) for finding in apart)]
    return _explained(apart, evidence) if apart else decomposition.router_findings(evidence)


check_command = commands_parity.check


def describe_run(run: FinishedRun) -> str:
    job = run.job
    where = "one process" if job.ranks == 1 else f"{job.parallelism} on {job.ranks} ranks"
    return where + (f" with {job.grad_accum} micro-batches" if job.grad_accum > 1 else "")


def _faults_of(reference: FinishedRun, evidence: Evidence) -> list[Finding]:
    if reference.failure:
        return [dataclasses.replace(reference.failure, side="reference")]
    faults = list(not_training(reference)) or list(_inconsistent(reference))
    return trainers.own_faults(faults, reference, evidence.execute, "reference")


def _explained(findings: list[Finding], evidence: Evidence) -> list[Finding]:
    side, words = sides.wrong_side(evidence, findings[0])
    wrong = Named("this run", evidence.run, evidence.execute)
    right = Named(describe_run(evidence.reference), evidence.reference, evidence.execute)
    if side == "reference":
        wrong, right = right, wrong
        turned = differences(wrong.run, right.run, bounds_for(right.run.job), right.name) or findings
        findings = [dataclasses.replace(f, message=f"in the reference run ({wrong.name}): {f.message}") for f in turned]
    return stages.blamed(trainers.differing(findings, wrong, right), side, words)


def _frozen_but_moved(run: FinishedRun, reference: FinishedRun) -> Iterator[Finding]:
    """Some trainers update their reference model on purpose, so it counts only if the reference run's stood still."""

    def first_moves(side: FinishedRun) -> dict[str, tuple[int, int]]:
        moves: dict[str, tuple[int, int]] = {}
        for trace in side.traces:
            for number, (before, after) in enumerate(itertools.pairwise(trace.steps), start=2):
                for role in before.frozen.keys() & after.frozen.keys():
                    if before.frozen[role] != after.frozen[role]:
                        moves.setdefault(role, (trace.rank, number))
        return moves

    on_purpose = first_moves(reference)
    for role, (rank, step) in sorted(first_moves(run).items()):
        if role not in on_purpose:
            message = f"a frozen model moved: the {role} model's frozen weights changed"
            yield Finding("parity", message, kind="frozen weights", rank=rank, step=step)


def _frozen_in_own_reference(evidence: Evidence) -> list[Finding]:
    """One process does not equal such a run, but still shows whether a frozen model is meant to move."""
    run = evidence.run
    if not (moved := list(_frozen_but_moved(run, dataclasses.replace(run, traces=[])))):
        return []
    if run.job.ranks > 1 and (alone := evidence.run_of(run.job.in_one_process(run.job.grad_accum))).outcome.completed:
        return list(_frozen_but_moved(run, alone))
    evidence.notes += [f"{finding.message}, and no other run tells whether that is meant" for finding in moved]
    return []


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
                finding = gap_finding(gap, "on rank 0")
                yield dataclasses.replace(
                    finding, message=f"the ranks drift apart: {finding.message}", kind="ranks", rank=rank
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
    if mean and (seen := run.traces[0].steps[step - 1].unclipped_norm) is not None:
        gap = Gap("norm before clipping", step, seen, size, abs(seen - size), bounds_for(run.job).update * size)
        if findings := beyond_bounds([gap], "as the mean of the ranks' own gradients", run.job):
            return findings
    if (limit := run.traces[0].clip_norm) and size > limit:
        mean = {name: gradient * limit / (size + 1e-6) for name, gradient in mean.items()}
    for rank in ranks if mean else ():
        gaps = tensor_gaps(
            "gradient", step, run.tensors("applied_gradient", step, rank), mean, bounds_for(run.job).update
        )
        if findings := beyond_bounds(gaps, "as the mean of the ranks' own gradients", run.job):
            return [dataclasses.replace(finding, rank=rank) for finding in findings]
    return []
