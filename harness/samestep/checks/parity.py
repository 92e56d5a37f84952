"""`parity`: the run trains on several GPUs what it would train on one, and its ranks agree."""

from __future__ import annotations

import contextlib
import dataclasses

from samestep.checks.compare import ranks
from samestep.checks.compare.comparison import Comparison
from samestep.checks.compare.differences import differences, largest_gap
from samestep.checks.compare.numbers import numbers_of, steps_stored, steps_taken
from samestep.checks.compare.replays import Replays
from samestep.checks.compare.tolerances import BF16, tolerances_for
from samestep.checks.explain import inspecting, stages
from samestep.checks.run import Evidence, FinishedRun, NotApplicable, NothingToCompare
from samestep.records.finding import Finding, Stage

#: A 16-bit gradient that is further than this share from the fp32 one gets a 16-bit reference of its own.
_16_BIT_GAP = 0.15


def check(evidence: Evidence) -> list[Finding]:
    run = evidence.run
    if fault := ranks.first_fault(run):
        return [inspecting.own_fault(evidence, fault, run.job)]
    recording = run.recording
    if _is_plainest(evidence):
        if moved := ranks.moved_although_frozen(run, None):
            evidence.notes.append(f"{moved.message}, and no other run tells whether that is meant")
        raise NothingToCompare("the run was one process on one device, so no run is plainer; start several ranks")
    if ranks.have_own_models(run):
        raise NotApplicable(
            "the ranks hold different parts of a model under the same names, so one process cannot be given their "
            "weights; shard them as DTensors, or let each layer keep the name that it has in the whole model"
        )
    if (stored := steps_stored(run)) < steps_taken(run):
        evidence.remarks.append(
            f"after step {stored} the ranks were only held to each other, to bound the disk it takes"
        )
    if recording.uses_16_bits and (findings := _check_in_fp32(evidence)) is not None:
        return findings
    replays = Replays(evidence, in_fp32=False)
    if (subject := replays.subject()) is None:
        raise NotApplicable(f"it could not be run again: {replays.obstacles[-1]}")
    if evidence.compared:  # the comparison in fp32 has said all that a reader should know
        evidence = dataclasses.replace(evidence, notes=[], remarks=[])
    return _compare(evidence, replays, subject)


def find_reference(evidence: Evidence) -> None:
    """Leave the reference with the evidence, for a check that needs it in a case without `parity`."""
    if "parity" not in evidence.settings.checks and not evidence.compared:
        with contextlib.suppress(NotApplicable):
            check(evidence)


def _is_plainest(evidence: Evidence) -> bool:
    recording = evidence.run.recording
    is_alone = len(evidence.run.recordings) == 1 and len(recording.gpus) < 2 and not recording.is_sharded
    is_scattered = recording.engagement is not None and recording.engagement.batch_devices > 1
    merges = recording.accumulation > 1 and Replays(evidence, in_fp32=False).declared_kind in (None, "full_batch")
    return is_alone and not (
        is_scattered or merges or evidence.settings.reference or recording.intent.steps_per_sample > 1
    )


def _compare(evidence: Evidence, replays: Replays, subject: FinishedRun) -> list[Finding]:
    if replays.plainer_by:
        evidence.changed.append(f"The numbers were compared in a further run {', '.join(replays.plainer_by)}.")
    return Comparison(evidence, replays, subject).findings()


def _check_in_fp32(evidence: Evidence) -> list[Finding] | None:
    """16 bits hide small faults. Returns None where the 16-bit run needs a reference of its own."""
    run, replays = evidence.run, Replays(evidence, in_fp32=True)
    subject = replays.subject()
    if subject is None or subject.recording.uses_16_bits:
        why = replays.obstacles[-1] if subject is None else "it casts to 16 bits by means of its own"
        evidence.notes.append(
            f"only faults that 16 bits show were looked for, since the script cannot run in fp32: {why}"
        )
        return None
    recording = run.recording
    if findings := _compare(evidence, replays, subject):
        return findings
    narrow, wide = numbers_of(run), numbers_of(subject)
    has_other_rows = [step.ranks[0].rows for step in narrow] != [step.ranks[0].rows for step in wide]
    if replays.plainer_by[1:] or has_other_rows:
        return []  # the two differ by their masks, by their compression, or by steps that a loss scaler skipped
    # A script may clip a gradient that is still scaled, if it scales the limit too.
    gap = max(largest_gap(narrow, wide, part) for part in ("applied", "gradient")[: 2 - recording.scales_loss])
    if gap > 0.9 and recording.scales_loss:
        narrow = [dataclasses.replace(step, gradient=step.applied) for step in narrow]
        wide = [dataclasses.replace(step, gradient=step.applied) for step in wide]
        found = differences(narrow, wide, BF16, "the same run without a loss scale", losses=False)
        stage: Stage = "clipping" if narrow[0].ranks[0].clip_norm else "optimizer"
        return stages.blamed([stages.placed(each, stage) for each in found], "run", "this run: fp32 needs no scale")
    tolerances = tolerances_for(recording)
    is_near = not recording.intent.is_exact or not differences(narrow, wide, tolerances, "", losses=True)
    return [] if is_near and gap <= _16_BIT_GAP else None
