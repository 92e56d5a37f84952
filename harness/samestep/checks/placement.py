"""`placement`: after every step, each tensor is on a device that its rank is meant to use.

An operation on misplaced tensors ends the run by itself, as on real GPUs. This audit finds those that no operation met.
"""

from __future__ import annotations

from collections.abc import Iterator

from samestep.checks.run import Evidence
from samestep.records.finding import Finding
from samestep.records.trace import Placement
from samestep.scenario.vocabulary import Mode


def check(evidence: Evidence) -> Iterator[Finding]:
    reported = set()
    for trace in evidence.run.traces:
        for number, step in enumerate(trace.steps, start=1):
            for found in step.placements:
                is_at_home = found.device in trace.home_devices
                if is_at_home or _is_offloaded(found, evidence.mode) or (found.role, found.kind) in reported:
                    continue
                reported.add((found.role, found.kind))
                owner = "the optimizer" if found.role == "optimizer" else f"the {found.role} model"
                others = f" and {found.count - 1} more" if found.count > 1 else ""
                yield Finding(
                    "placement",
                    f"{owner} has its {found.kind} {found.example}{others} on {found.device}, "
                    f"not on {' or '.join(trace.home_devices)}",
                    kind=f"{found.role} {found.kind}",
                    rank=trace.rank,
                    step=number,
                )


def _is_offloaded(found: Placement, mode: Mode) -> bool:
    if not mode.offloads or found.device != "cpu":
        return False
    return found.role == "optimizer" or (found.kind == "parameter" and mode.shards_parameters)
