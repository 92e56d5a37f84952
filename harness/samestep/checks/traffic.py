"""`traffic`: between stacks, no rank's step sends more bytes, or calls far more collectives."""

from __future__ import annotations

from dataclasses import replace

from samestep.checks.measuring import Difference, describe_change, extra_shares, has_grown, usages, with_lines
from samestep.checks.run import Evidence, FinishedRun, NothingToCompare
from samestep.records.finding import Finding
from samestep.records.usage import Share, StepUsage, readable_bytes

#: Each metric that a release begins to log adds a collective or two, of a few bytes each.
_LEAST_BYTES = 1 << 10
_LEAST_CALLS = 16


def check(evidence: Evidence) -> list[Finding]:
    raise NothingToCompare("it compares two stacks, and this case ran on one")


def compare(head: FinishedRun, base: FinishedRun) -> Difference:
    """Hold each rank's last step against the base's. Earlier steps also send what sets the wrappers up."""
    if len(head.recordings) == 1:
        raise NothingToCompare("one process sends nothing")
    pairs = [(own.steps[-1], other.steps[-1]) for own, other in zip(usages(head), usages(base), strict=False)]
    findings = [replace(found, rank=rank) for rank, pair in enumerate(pairs) if (found := _growth(*pair))]
    own_bytes, other_bytes = (max(step.collective_bytes for step in side) for side in zip(*pairs, strict=True))
    is_saving = has_grown(other_bytes, own_bytes, _LEAST_BYTES)
    return Difference(
        findings[:1], [f"a step's traffic fell {describe_change(own_bytes, other_bytes)}"] if is_saving else []
    )


def _growth(own: StepUsage, base: StepUsage) -> Finding | None:
    counts = f"from {base.collectives} to {own.collectives}"
    if has_grown(own.collective_bytes, base.collective_bytes, _LEAST_BYTES):
        by, value, expected = "bytes", own.collective_bytes, base.collective_bytes
        calls = (
            "in as many collectives" if own.collectives == base.collectives else f"and its collectives went {counts}"
        )
        message = f"a step's traffic grew {describe_change(value, expected)}, {calls}"
    elif own.collectives - base.collectives >= max(base.collectives, _LEAST_CALLS):
        by, value, expected = "count", own.collectives, base.collectives
        message = f"the number of collectives in a step grew {counts}"
    else:
        return None
    numbers = {"value": float(value), "expected": float(expected)}
    finding = Finding("traffic", message, kind=f"changed {by}", numbers=numbers, side="head")
    return with_lines(finding, extra_shares(own.senders, base.senders, by), _describe)


def _describe(share: Share) -> str:
    calls = f" and {share.count} call{'s' if share.count != 1 else ''}" if share.count > 0 else ""
    return f"{readable_bytes(share.bytes)}{calls} of {share.kind}"
