"""The measuring runs behind `memory` and `traffic`, and finding the lines at which one uses more than another."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from samestep.checks.run import FinishedRun, NothingToCompare
from samestep.errors import Misconfigured
from samestep.records.finding import Finding
from samestep.records.job import Job
from samestep.records.script import Script
from samestep.records.usage import REAL_LAYERS, REAL_VOCABULARY, REAL_WIDTH, RankUsage, Share, readable_bytes

Execute = Callable[[Job], FinishedRun]

#: A figure that changes by more than this share between two stacks is a finding, or a saving.
TOLERANCE = 0.15
#: Optimizers make their state in the first step, and DDP rebuilds its buckets in the second.
STEPS = 3
_LINES_SHOWN = 3


@dataclass(frozen=True)
class Difference:
    """What one check makes of a measuring run on the head and the same on the base."""

    findings: list[Finding] = field(default_factory=list)
    savings: list[str] = field(default_factory=list)
    #: What the figures leave out.
    caveats: list[str] = field(default_factory=list)


def measure(execute: Execute, job: Job, where: str = "") -> FinishedRun:
    """Run the job as a measuring run. Raises NothingToCompare if it does not train."""
    try:
        run = execute(replace(job, is_measuring=True))
    except Misconfigured as error:
        raise NothingToCompare(f"its measuring run{where} was refused: {error}") from None
    if not run.outcome.completed or not run.recordings or not all(usage.steps for usage in usages(run)):
        problem = run.failure.message if run.failure else run.outcome.unsupported or "it took no step"
        raise NothingToCompare(f"its measuring run{where} did not finish: {problem}; see {run.folder.path}")
    return run


def usages(run: FinishedRun) -> list[RankUsage]:
    return [recording.usage for recording in run.recordings]


def for_steps(job: Job, steps: int, *, even_rows: bool = False) -> Job:
    """Return the job with another number of steps, which for a script are whole batches of one epoch."""
    if not isinstance(script := job.workload, Script):
        return replace(job, steps=steps)
    plain = dict.fromkeys(("steps_per_epoch", "epochs", "rows", "padded_rows", "saves_at"))
    ragged = script.ragged_rows and not even_rows
    return replace(job.with_workload(steps=steps, exports=False, ragged_rows=ragged, **plain), steps=steps)


def at_full_size(job: Job) -> Job:
    """Return the job with hollow tensors: a command with its own models, and a script with models of a real size."""
    if not isinstance(job.workload, Script):
        full = job.at_full_size()
        layout, rehearsal = replace(full.layout, gpu_memory=None), replace(full.rehearsal, goes_on=False)
        return replace(full, steps=STEPS, layout=layout, rehearsal=rehearsal)
    sizes = {"width": max(job.workload.width, REAL_WIDTH), "layers": max(job.workload.layers, REAL_LAYERS)}
    return replace(for_steps(job, STEPS).with_workload(**sizes, least_vocabulary=REAL_VOCABULARY), is_hollow=True)


def largest_inputs(run: FinishedRun) -> list[int]:
    return max((each.fit.largest_input for each in run.recordings if each.fit), key=math.prod, default=[])


def has_grown(value: int, base: int, least: int) -> bool:
    return value - base > max(TOLERANCE * base, least)


def describe_change(value: int, base: int) -> str:
    share = f" ({value / base - 1:+.0%})" if base else ""
    return f"from {readable_bytes(base)} to {readable_bytes(value)}{share}"


def extra_shares(shares: Sequence[Share], base: Sequence[Share], by: str = "bytes") -> list[Share]:
    """Return what each function has in `shares` beyond what it has in `base`, most first, as its line that adds most.

    Lines are matched by their code, because their numbers change between releases.
    """
    by_function: dict[tuple[str, str], list[int]] = collections.defaultdict(lambda: [0, 0])
    by_code: collections.Counter[tuple[str, str, str | None]] = collections.Counter()
    for sign, side in ((1, shares), (-1, base)):
        for share in side:
            by_function[share.kind, share.function][0] += sign * share.bytes
            by_function[share.kind, share.function][1] += sign * share.count
            by_code[share.kind, share.function, share.source] += sign * getattr(share, by)
    # What one function loses and another gains, to the byte, has only moved, as when a function is renamed.
    lost = collections.Counter((kind, -size, -count) for (kind, _), (size, count) in by_function.items())
    for key, (size, count) in by_function.items():
        if size > 0 and lost[key[0], size, count]:
            lost[key[0], size, count] -= 1
            by_function[key] = [0, 0]
    extra: dict[tuple[str, str], Share] = {}
    for share in sorted(shares, key=lambda share: -by_code[share.kind, share.function, share.source]):
        size, count = by_function[key := (share.kind, share.function)]
        extra.setdefault(key, replace(share, bytes=size, count=count))
    ranked = sorted((share for share in extra.values() if getattr(share, by) > 0), key=lambda s: -getattr(s, by))
    return [share for share in ranked[:_LINES_SHOWN] if getattr(share, by) * 10 >= getattr(ranked[0], by)]


def with_lines(finding: Finding, extra: Sequence[Share], describe: Callable[[Share], str]) -> Finding:
    """Place a finding at the line that adds most, and list what each of the lines adds."""
    if not extra:
        return finding
    first, *others = extra
    details = [("adds", describe(first))]
    details += [
        ("also", f"{describe(s)} at {s.location or 'no known line'}   {s.source or ''}".strip()) for s in others
    ]
    return replace(finding, location=first.location or None, source=first.source, details=(*details, *finding.details))
