"""`fit`: at full size, the job needs no more memory than its GPUs have."""

from __future__ import annotations

import collections
import typing
from collections.abc import Sequence
from dataclasses import dataclass, replace

from samestep.checks import resume
from samestep.checks.basis import Against, Basis
from samestep.checks.run import Evidence, FinishedRun, NotApplicable
from samestep.records.finding import Finding
from samestep.records.fit import Fit, FitPhase, Peak, PhaseMemory, RankFit, allowance
from samestep.records.recording import Recording
from samestep.records.usage import readable_bytes

#: How far allocated and reserved bytes may be from a real GPU's. The benchmark `fit` measures them.
ALLOCATED_ERROR, RESERVED_ERROR = 0.05, 0.15
_PHASES: tuple[FitPhase, ...] = typing.get_args(FitPhase)
_LINES_SHOWN = 3
_STOPPED = "the run at full size was stopped after a few steps, so `fit` has not seen what it does at its end"
_EXPANDABLE = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"


@dataclass(frozen=True)
class _Load:
    """What all ranks together put on one GPU in one phase, with their allowances."""

    allocated: int
    occupied: int
    allowance: int
    #: The rank that has most there, and its peak.
    recording: Recording
    peak: Peak

    @property
    def least(self) -> float:
        return max(self.allocated * (1 - ALLOCATED_ERROR), self.occupied * (1 - RESERVED_ERROR)) + self.allowance

    @property
    def most(self) -> float:
        return self.occupied * (1 + ALLOCATED_ERROR) + self.allowance


def check(evidence: Evidence) -> list[Finding]:
    job = evidence.run.job.at_full_size()
    if not (capacity := job.layout.gpu_memory):
        raise NotApplicable("it needs the size of a GPU; give --gpu-memory")
    if job != evidence.run.job:
        evidence.tell("running the command at full size, with hollow tensors")
    run = evidence.run_of(job)
    if run.failure and run.failure.error_type == "OutOfMemoryError":  # the script caught it, and raised it again
        return [replace(run.failure, check="fit", kind="out of memory")]
    runs = [_finished(run, "the run at full size")]
    evidence.notes += [] if run.outcome.exit_status == 0 else [_STOPPED]
    if max(load.least for load in _loads(runs)) <= capacity and (again := resume.job_from(run, evidence.settings)):
        evidence.tell("resuming at full size")
        runs.append(_finished(evidence.run_of(again), "the resumed run at full size"))
        evidence.has_resumed = True
    evidence.fit = _summary(runs, capacity)
    loads = _loads(runs)
    most = max(load.occupied + load.allowance for load in loads)
    ways = (f"{readable_bytes(most)} of {readable_bytes(capacity)} at full size",)
    evidence.held_to("fit", Basis(Against.GPU_MEMORY, ways=ways))
    # The job ends in the first phase that is too large.
    if over := [load for load in loads if load.least > capacity]:
        load = min(over, key=lambda load: (_PHASES.index(load.peak.phase), -load.least))
        if reason := _why_overstated(load, capacity):
            raise NotApplicable(f"{_needs(load, capacity)}, but {reason}")
        return [_finding(load, capacity)]
    if (load := max(loads, key=lambda load: load.most)).most > capacity:
        advice = f"; {_EXPANDABLE} would lessen its fragmentation" if _is_fragmented(load) else ""
        raise NotApplicable(f"{_needs(load, capacity)}, which is nearer than samestep's error{advice}")
    return []


def _finished(run: FinishedRun, name: str) -> FinishedRun:
    if run.failure or not run.recordings or not all(each.fit and each.fit.peaks for each in run.recordings):
        where = f" at {run.failure.location}" if run.failure and run.failure.location else ""
        problem = f"{run.failure.message}{where}" if run.failure else "it took no step on a GPU"
        raise NotApplicable(f"{name} did not finish: {problem}; see {run.log}")
    return run


def _fit_of(recording: Recording) -> RankFit:
    return recording.fit or RankFit()


def _loads(runs: Sequence[FinishedRun]) -> list[_Load]:
    loads = []
    for run in runs:
        sharing: dict[object, list[tuple[Recording, Peak]]] = collections.defaultdict(list)
        for recording in run.recordings:
            for peak in _fit_of(recording).peaks:
                sharing[recording.node, peak.gpu, peak.phase].append((recording, peak))
        for pairs in sharing.values():
            sizes = sum(peak.allocated for _, peak in pairs), sum(peak.occupied for _, peak in pairs)
            outside = allowance(len(run.recordings)) + allowance(1) * (len(pairs) - 1)
            loads.append(_Load(*sizes, outside, *max(pairs, key=lambda pair: pair[1].allocated)))
    return loads


def _summary(runs: Sequence[FinishedRun], capacity: int) -> Fit:
    by_rank = [[*map(_fit_of, each)] for each in zip(*(run.recordings for run in runs), strict=False)]
    peaks = [[peak for fit in fits for peak in fit.peaks] for fits in by_rank]

    def highest(phases: Sequence[FitPhase]) -> tuple[list[int], list[int]]:
        chosen = [[peak for peak in own if peak.phase in phases] for own in peaks]
        allocated = [max((peak.allocated for peak in own), default=0) for own in chosen]
        return allocated, [max((peak.reserved for peak in own), default=0) for own in chosen]

    phases = [PhaseMemory(name, *sizes) for name in _PHASES if any((sizes := highest([name]))[0])]
    return Fit(
        *highest(_PHASES),
        max(phases, key=lambda phase: max(phase.allocated_bytes)).name,
        phases,
        [max(fit.host_bytes for fit in fits) for fits in by_rank],
        capacity,
        allowance(len(by_rank)),
        list(dict.fromkeys(sentence for fits in by_rank for fit in fits for sentence in fit.assumptions)),
    )


def _needs(load: _Load, capacity: int) -> str:
    need = readable_bytes(load.occupied + load.allowance)
    return f"{load.peak.phase} needs {need} on GPU {load.peak.gpu}, which has {readable_bytes(capacity)}"


def _is_fragmented(load: _Load) -> bool:
    return load.occupied > load.allocated * (1 + ALLOCATED_ERROR)


def _why_overstated(load: _Load, capacity: int) -> str | None:
    """A real GPU would run fused kernels in some places where virtual ones make a tensor for every operator."""
    usage = load.recording.usage
    counted, kept = usage.peak_bytes, max((step.kept.bytes for step in usage.steps), default=0)
    if usage.uncounted_files and counted * (1 - ALLOCATED_ERROR) + load.allowance <= capacity:
        return f"that includes temporaries of {usage.uncounted_files[0]}, which Triton avoids on a GPU"
    if _fit_of(load.recording).was_compiled and kept + load.allowance <= capacity:
        return "that is without torch.compile, which needs fewer activations"
    return None


def _finding(load: _Load, capacity: int) -> Finding:
    usage, peak = load.recording.usage, load.peak
    levels = [usage.loading, *(step.peak for step in usage.steps), usage.ending]
    shares = min(levels, key=lambda level: abs(level.bytes - peak.allocated)).shares
    kinds: collections.Counter[str] = collections.Counter()
    for share in shares:
        kinds[share.kind] += share.bytes
    parts = [f"{readable_bytes(size)} of {kind}" for kind, size in kinds.most_common() if size * 100 > peak.allocated]
    others = {
        "of other ranks or of the cache's fragments": load.occupied - kinds.total(),
        "for CUDA's context and NCCL": load.allowance,
    }
    parts += [f"{readable_bytes(size)} {what}" for what, size in others.items() if size > 0]
    details = [("held by", ", ".join(parts))]
    details += [
        ("most", f"{readable_bytes(share.bytes)} of {share.kind} at {share.location}   {share.source or ''}".strip())
        for share in shares[:_LINES_SHOWN]
    ]
    details += [("try", _EXPANDABLE)] if load.allocated + load.allowance < capacity else []
    numbers = {"value": float(load.occupied + load.allowance), "expected": float(capacity)}
    finding = Finding("fit", f"the job does not fit: {_needs(load, capacity)}", peak.location, peak.source)
    return replace(finding, kind=peak.phase, rank=load.recording.rank, numbers=numbers, details=tuple(details))
