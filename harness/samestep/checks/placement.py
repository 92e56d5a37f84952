"""`placement`: after every step, each tensor is on a device that its rank is meant to use.

An operation on misplaced tensors ends the run by itself, as on real GPUs. This audit finds those that no operation met.
"""

from __future__ import annotations

from collections.abc import Iterator

from samestep.checks.run import Evidence, FinishedRun
from samestep.records.finding import Finding
from samestep.records.recording import Placement, Recording

#: The kinds of tensor, with causes before effects: a misplaced model also misplaces its batch and its loss.
_KINDS = ("parameter", "buffer", "gradient", "state", "batch", "loss")


def check(evidence: Evidence) -> list[Finding]:
    run = evidence.run
    users: dict[str, list[int]] = {}
    for recording in run.recordings:
        for gpu in recording.gpus:
            users.setdefault(gpu, []).append(recording.rank)
    if not users and not run.intent.devices:
        evidence.notes.append("the command kept its parameters on the CPU")
    findings = [finding for finding in run.outcome.findings if finding.check == "placement"]
    shared = [item for item in users.items() if len(item[1]) > 1 and not run.job.layout.shares_gpu]
    for gpu, ranks in shared[:1] if len({recording.node for recording in run.recordings}) == 1 else ():
        message = (
            f"ranks {' and '.join(map(str, ranks))} all keep parameters on GPU {gpu}; each rank should use its own"
        )
        return [*findings, Finding("placement", message, kind="shared GPU", rank=ranks[1])]
    return [*findings, *_misplaced(run)]


def _misplaced(run: FinishedRun) -> Iterator[Finding]:
    """Yield one finding for each model, at the first rank and step where any of its tensors is misplaced."""
    reported = set()
    for recording in run.recordings:
        for number, step in enumerate(recording.steps, start=1):
            homes = recording.intent.devices or sorted({p.device for p in step.placements if p.kind == "parameter"})
            misplaced: dict[str, list[Placement]] = {}
            for found in sorted(step.placements, key=lambda found: _KINDS.index(found.kind)):
                if found.device not in homes and not _is_intended(found, recording, homes):
                    misplaced.setdefault(found.role, []).append(found)
            for role, (first, *others) in misplaced.items():
                if role not in reported:
                    reported.add(role)
                    owner = "the optimizer" if role == "optimizer" else f"the {role} model"
                    yield Finding(
                        "placement",
                        f"{owner} has its {_describe(first)}, not on {' or '.join(homes)}",
                        kind=f"{role} {first.kind}",
                        rank=recording.rank,
                        step=number,
                        details=tuple(("also", _describe(other)) for other in others),
                    )


def _describe(found: Placement) -> str:
    name = "" if found.example == found.kind else f" {found.example}"
    others = f" and {found.count - 1} more" if found.count > 1 else ""
    return f"{found.kind}{name}{others} on {found.device}"


def _is_intended(found: Placement, recording: Recording, homes: list[str]) -> bool:
    if recording.intent.layout is None:  # a script may keep anything on the CPU, but nothing on another rank's GPU
        has_own_gpu = recording.world_size > 1 and any(home.startswith("cuda") for home in homes)
        return not has_own_gpu or not found.device.startswith("cuda")
    mode = recording.intent.layout.mode
    if mode.splits_layers and found.kind in ("batch", "loss"):
        return found.device.startswith("cuda")  # they pass through the trainer's device, which the map may leave out
    is_meant = (
        mode.offloads_optimizer if found.role == "optimizer" else found.kind == "parameter" and mode.offloads_parameters
    )
    return is_meant and found.device == "cpu"
