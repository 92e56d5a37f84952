"""`placement`: after every step, each tensor is on a device that its rank is meant to use.

An operation on misplaced tensors ends the run by itself, as on real GPUs. This audit finds those that no operation met.
"""

from __future__ import annotations

from collections.abc import Iterator

from samestep.checks.run import Evidence
from samestep.records.finding import Finding
from samestep.records.layout import Mode
from samestep.records.trace import Placement

#: Causes before their effects: a misplaced model draws its batch and its loss after it.
_KINDS = ("parameter", "buffer", "gradient", "state", "batch", "loss")


def check(evidence: Evidence) -> Iterator[Finding]:
    """One finding for each model, at the first rank and step where some of it is misplaced."""
    reported = set()
    for trace in evidence.run.traces:
        for number, step in enumerate(trace.steps, start=1):
            misplaced: dict[str, list[Placement]] = {}
            for found in sorted(step.placements, key=lambda found: _KINDS.index(found.kind)):
                if found.device not in trace.home_devices and not _is_intended(found, evidence.run.job.layout.mode):
                    misplaced.setdefault(found.role, []).append(found)
            for role, (first, *others) in misplaced.items():
                if role not in reported:
                    reported.add(role)
                    owner = "the optimizer" if role == "optimizer" else f"the {role} model"
                    yield Finding(
                        "placement",
                        f"{owner} has its {_describe(first)}, not on {' or '.join(trace.home_devices)}",
                        kind=f"{role} {first.kind}",
                        rank=trace.rank,
                        step=number,
                        details=tuple(("also", _describe(other)) for other in others),
                    )


def check_command(evidence: Evidence) -> list[Finding]:
    """A command chooses its own devices, so the only rule is that no two ranks choose the same."""
    users: dict[str, list[int]] = {}
    for trace in evidence.run.traces:
        for gpu in trace.recording.gpus if trace.recording else ():
            users.setdefault(gpu, []).append(trace.rank)
    if not users:
        evidence.notes.append("the command kept its parameters on the CPU")
    findings = [finding for finding in evidence.run.outcome.findings if finding.check == "placement"]
    for gpu, ranks in [item for item in users.items() if len(item[1]) > 1][:1]:
        message = (
            f"ranks {' and '.join(map(str, ranks))} all keep parameters on GPU {gpu}; each rank should use its own"
        )
        findings.append(Finding("placement", message, kind="shared GPU", rank=ranks[1]))
    return findings


def _describe(found: Placement) -> str:
    name = "" if found.example == found.kind else f" {found.example}"
    others = f" and {found.count - 1} more" if found.count > 1 else ""
    return f"{found.kind}{name}{others} on {found.device}"


def _is_intended(found: Placement, mode: Mode) -> bool:
    if mode.splits_layers and found.kind in ("batch", "loss"):
        return found.device.startswith("cuda")  # they pass through the trainer's device, which the map may leave out
    is_meant = (
        mode.offloads_optimizer if found.role == "optimizer" else found.kind == "parameter" and mode.offloads_parameters
    )
    return is_meant and found.device == "cpu"
