"""`memory`: no rank keeps more GPU memory after every step and, between stacks, no rank's peak grows."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from samestep.checks import measuring
from samestep.checks.measuring import Difference, describe_change, extra_shares, has_grown, usages, with_lines
from samestep.checks.run import Evidence, FinishedRun, NothingToCompare
from samestep.records.finding import Finding
from samestep.records.usage import Level, RankUsage, Share, readable_bytes

#: Less growth than this is a handful of scalars, each of which takes a block of 512 bytes.
_LEAST_GROWTH = 16 << 10
_ACTIVATION_GROWTH = 0.5
_LEAST_LEAK = 4 << 10
#: Optimizers and wrappers allocate what they keep during the first two steps.
_SETTLED_STEP = 2
_LEAK_STEPS, _LEAST_LEAK_STEPS = 8, 5
_PHASES = {"forward": "the forward pass", "backward": "the backward pass", "optimizer": "the optimizer's step"}


def check(evidence: Evidence) -> list[Finding]:
    """Look for a leak, in a further run that is long enough to tell one from rows of unequal length."""
    job = measuring.for_steps(evidence.run.job, max(evidence.run.job.steps or 0, _LEAK_STEPS), even_rows=True)
    ranks = usages(measuring.measure(evidence.run_of, job))
    if (steps := min(len(usage.steps) for usage in ranks)) < _LEAST_LEAK_STEPS:
        raise NothingToCompare(f"a leak shows only over {_LEAST_LEAK_STEPS} steps, and the run ended after {steps}")
    leaks = [leak for rank, usage in enumerate(ranks) if (leak := _leak(rank, usage))]
    largest = max(leaks, key=lambda leak: leak.numbers["bytes_per_step"], default=None)
    if largest and largest.numbers["bytes_per_step"] < _LEAST_LEAK:
        evidence.notes.append(f"{largest.message}, which is too little to count as a leak")
        return []
    return [largest] if largest else []


def _leak(rank: int, usage: RankUsage) -> Finding | None:
    kept = [step.kept for step in usage.steps[_SETTLED_STEP - 1 :]]
    growth = [later.bytes - earlier.bytes for earlier, later in itertools.pairwise(kept)]
    # A cache grows now and then, as longer rows come, and a buffer that is emptied falls.
    if min(growth) < 0 or 2 * sum(map(bool, growth)) < len(growth):
        return None
    per_step = (kept[-1].bytes - kept[0].bytes) / (len(kept) - 1)
    message = f"GPU memory grows by {readable_bytes(per_step)} with every step{'' if all(growth) else ', on average'}"
    finding = Finding("memory", message, kind="leak", rank=rank, numbers={"bytes_per_step": per_step})
    # A leaked tensor is an activation in its own step and a buffer later, so kinds are not told apart.
    last, first = ([replace(share, kind="") for share in level.shares] for level in (kept[-1], kept[0]))
    return with_lines(
        finding, extra_shares(last, first), lambda s: f"{readable_bytes(s.bytes)} in {len(kept) - 1} steps"
    )


def compare(head: FinishedRun, base: FinishedRun) -> Difference:
    """Hold each rank's peaks against the base's. A finding names the rank on which that peak grew most."""
    pairs = list(enumerate(zip(usages(head), usages(base), strict=False)))
    findings = [finding for rank, (own, other) in pairs for finding in _growth(rank, own, other)]
    findings.sort(key=lambda finding: finding.numbers["expected"] - finding.numbers["value"])
    largest = {finding.kind: finding for finding in reversed(findings)}
    own_peak, other_peak = (max(usage.peak_bytes for usage in usages(run)) for run in (head, base))
    is_saving = has_grown(other_peak, own_peak, _LEAST_GROWTH)
    savings = [f"peak memory fell {describe_change(own_peak, other_peak)}"] if is_saving else []
    files = sorted({file for usage in (*usages(head), *usages(base)) for file in usage.uncounted_files})
    caveats = [f"the temporaries of {file} were not measured, since Triton replaces them on a GPU" for file in files]
    return Difference([finding for finding in findings if finding is largest[finding.kind]], savings, caveats)


def _growth(rank: int, own: RankUsage, base: RankUsage) -> Iterator[Finding]:
    (step, peak), (_, base_peak) = _training_peak(own), _training_peak(base)
    if has_grown(peak.bytes, base_peak.bytes, _LEAST_GROWTH):
        message = f"peak memory grew {describe_change(peak.bytes, base_peak.bytes)}, in {_PHASES[peak.phase]}"
        # Growth shows best against the base at its own peak, even where that lies in another phase.
        yield _finding(message, "changed peak", rank, step, peak, base_peak)
    else:
        # Weights hide the activations of short rows, which a job with real ones would run out of memory for.
        most, other = (max((each.activations for each in side.steps), key=lambda a: a.bytes) for side in (own, base))
        if most.bytes - other.bytes > max(_ACTIVATION_GROWTH * other.bytes, _LEAST_GROWTH):
            message = f"peak memory grew {describe_change(most.bytes, other.bytes)} in the activations alone"
            yield _finding(message, "changed peak", rank, step, most, other)
    # Loading that needs no more than training goes on to keep can never be what runs out of memory.
    if has_grown(own.loading.bytes, max(base.loading.bytes, own.steps[-1].kept.bytes), _LEAST_GROWTH):
        message = f"peak memory grew {describe_change(own.loading.bytes, base.loading.bytes)}, while loading"
        yield _finding(message, "changed loading peak", rank, None, own.loading, base.loading)


def _training_peak(usage: RankUsage) -> tuple[int, Level]:
    return max(enumerate((step.peak for step in usage.steps), 1), key=lambda numbered: numbered[1].bytes)


def _finding(message: str, kind: str, rank: int, step: int | None, own: Level, base: Level) -> Finding:
    numbers = {"value": float(own.bytes), "expected": float(base.bytes)}
    finding = Finding("memory", message, kind=kind, rank=rank, step=step, numbers=numbers, side="head")
    return with_lines(finding, extra_shares(own.shares, base.shares), _describe)


def _describe(share: Share) -> str:
    return f"{readable_bytes(share.bytes)} of {share.kind}"
