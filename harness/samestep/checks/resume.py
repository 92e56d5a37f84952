"""`resume`: fresh ranks that go on from a checkpoint take the same next steps as the uninterrupted run."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy

from samestep.checks.basis import Against, Basis
from samestep.checks.compare.ranks import in_words, same_rates
from samestep.checks.compare.tensors import Tensors, distance, norm, shown_name, total_norm
from samestep.checks.compare.tolerances import FP32, tolerances_for
from samestep.checks.explain import stages
from samestep.checks.run import Evidence, FinishedRun, NotApplicable, NothingToCompare
from samestep.checks.timeline import Timeline
from samestep.records.finding import Finding, Kind
from samestep.records.job import Job
from samestep.records.source import outside_copies
from samestep.records.timeline import RESUMED_STEPS, Access, Entry, Resumption, Update
from samestep.scenario.settings import Settings

#: A checkpoint may store its weights in 16 bits.
_STORED_ROUNDING = 2.0**-6
#: The share of an update by which a resumed one may differ. An optimizer that has lost its state is far beyond it.
_UPDATE = {False: 0.02, True: 0.3}
_SPOILING = (Kind.RANKS, Kind.NOT_FINITE, Kind.STEPS)


def check(evidence: Evidence) -> list[Finding]:
    run, words = evidence.run, evidence.settings.resume
    timeline = run.timeline
    if run.failure or any(f.check in ("files", "export") or f.kind in _SPOILING for f in evidence.findings):
        raise NothingToCompare("the uninterrupted run has a finding that would spoil its checkpoint")
    if not (snapshot := _snapshot(timeline, words)):
        raise evidence.lacking("the run saved no checkpoint that further steps followed")
    if not (checkpoint := _checkpoint(timeline, snapshot.step)) or not Path(snapshot.text + checkpoint).exists():
        raise NotApplicable(f"the checkpoint of step {snapshot.step} was gone by the next step")
    evidence.tell(f"resuming from the checkpoint of step {snapshot.step}")
    resumed = evidence.execute(_job(run, snapshot, checkpoint, words))
    is_meant = bool(words or resumed.timeline.of("checkpoint") or _has_read_a_save(resumed.timeline, timeline))
    if _is_by_framework(timeline, snapshot) and not is_meant:
        raise NotApplicable(f"the script does not get to train among its checkpoints; see {resumed.log}")
    if resumed.outcome.unsupported or not is_meant:
        why = resumed.outcome.unsupported or "the script does not resume by itself; --resume gives the words for that"
        raise NotApplicable(why)
    when = f"after resuming from step {snapshot.step}"
    if failure := resumed.failure:
        if words and not resumed.outcome.had_ranks and len(run.recordings) > 1:
            raise NotApplicable(f"the command failed with the words of --resume; see {resumed.log}")
        details = (*failure.details, ("its log", str(resumed.log)))
        return [replace(failure, check="resume", message=f"{when}: {failure.message}", details=details)]
    if not resumed.timeline.of("update"):
        raise NotApplicable("the resumed run took no step")
    evidence.has_resumed = True
    step = _step_resumed_from(timeline, resumed.timeline, [each.step for each in _snapshots(timeline)], snapshot.step)
    for rank in range(len(run.recordings)):
        for kind, message in _differences(evidence, resumed.timeline, step, rank):
            finding = Finding("resume", f"after resuming from step {step}: {message}", kind=kind, rank=rank)
            placed = stages.placed(
                finding, stages.stage_of_kind(finding) or ("loss" if kind == Kind.LOSS else "optimizer")
            )
            return stages.blamed([placed], "run", "the resumed run, since only it depends on the checkpoint")
    return []


def job_from(run: FinishedRun, settings: Settings) -> Job | None:
    """Return the job that resumes the run, if it has a checkpoint and is known to take one."""
    snapshot = _snapshot(run.timeline, settings.resume)
    if not snapshot or not (settings.resume or _is_by_framework(run.timeline, snapshot)):
        return None
    checkpoint = _checkpoint(run.timeline, snapshot.step)
    return _job(run, snapshot, checkpoint, settings.resume) if Path(snapshot.text + checkpoint).exists() else None


def _snapshots(timeline: Timeline) -> list[Entry]:
    return [each for each in timeline.of("snapshot") if len(_updates(timeline, 0)) > each.step]


def _is_by_framework(timeline: Timeline, snapshot: Entry) -> bool:
    return any(entry.step == snapshot.step for entry in timeline.of("checkpoint"))


def _snapshot(timeline: Timeline, words: tuple[str, ...] | None) -> Entry | None:
    """One with all the steps after it comes first, and of those the latest, which may lie in a later epoch."""
    takes_any = words or not timeline.of("checkpoint")
    candidates = [each for each in _snapshots(timeline) if takes_any or _is_by_framework(timeline, each)]
    return max(candidates, key=lambda s: (bool(timeline.weights(s.step + RESUMED_STEPS, 0)), s.step), default=None)


def _job(run: FinishedRun, snapshot: Entry, checkpoint: str, words: tuple[str, ...] | None) -> Job:
    resumption = Resumption(
        str(run.folder.recording), snapshot.text, checkpoint if run.timeline.of("checkpoint") and not words else ""
    )
    job = replace(run.job, rehearsal=replace(run.job.rehearsal, resumption=resumption))
    added = [word.replace("{checkpoint}", checkpoint) for word in words or ()]
    return job.with_workload(words=(*job.command.words, *added)) if added else job


def _checkpoint(timeline: Timeline, step: int) -> str:
    """What a framework calls its checkpoint; else one rank's file with an optimizer's state, or the common folder."""
    if named := [entry.text for entry in timeline.of("checkpoint") if entry.step == step]:
        return outside_copies(named[0])
    saves = [(entry.rank, entry.save) for entry in timeline.of("save") if entry.step == step and entry.save]
    accesses = [entry.access for entry in timeline.of("access") if entry.step == step and entry.access]
    paths = [save.path for _, save in saves if save.has_optimizer and save.tensors][-1:]
    if not paths or len({rank for rank, _ in saves}) > 1:
        paths = [access.path for access in accesses if access.action == "saves"]
    return _renamed(os.path.commonpath(paths), accesses) if paths else ""


def _renamed(path: str, accesses: list[Access]) -> str:
    for access in accesses:
        if access.target and (path == access.path or path.startswith(f"{access.path}/")):
            path = access.target + path.removeprefix(access.path)
    return path


def _has_read_a_save(resumed: Timeline, first: Timeline) -> bool:
    changes = [entry.access for entry in first.of("access") if entry.access and entry.step]
    saved = {_renamed(each.path, changes) for each in changes if each.action == "saves"}
    reads = (entry.access.path for entry in resumed.of("access") if entry.access and not entry.step)
    was_read = any(path == each or path.startswith(f"{each}/") for path in reads for each in saved)
    # Compiled code reads unseen, which then shows in the weights.
    start = resumed.weights(0, 0)
    return was_read or any(start and not distance(start, first.weights(e.step, 0)) for e in first.of("snapshot"))


def _step_resumed_from(first: Timeline, resumed: Timeline, steps: list[int], expected: int) -> int:
    """The words of --resume may name an earlier checkpoint than the latest."""
    start = resumed.weights(0, 0)
    gaps = {step: distance(start, first.weights(step, 0)) for step in (expected, *steps)}
    nearest = min(gaps, key=lambda step: gaps[step])
    return nearest if gaps[nearest] < gaps[expected] / 4 else expected


def _updates(timeline: Timeline, rank: int) -> list[Update]:
    return [entry.update for entry in timeline.of("update", rank) if entry.update]


def _differences(evidence: Evidence, resumed: Timeline, step: int, rank: int) -> Iterator[tuple[str, str]]:
    """Yield the first difference. A step that may differ by right ends the comparison, with a note."""
    first, recording = evidence.run.timeline, evidence.run.recording
    is_exact, tolerances = recording.intent.is_exact, tolerances_for(recording)
    rounding = max(recording.start_rounding, 1e-6) if is_exact else _STORED_ROUNDING
    yield from _other_start(resumed.weights(0, rank), first.weights(step, rank), first.weights(0, rank), rounding)
    whole = _updates(first, rank)
    # A script that works out its epoch or its schedule from its step does not know that an epoch was cut.
    is_hurried = any(entry.step <= step for entry in first.of("hurried"))
    for later, (own, due) in enumerate(zip(_updates(resumed, rank)[:RESUMED_STEPS], whole[step:], strict=False), 1):
        evidence.bases["resume"] = [Basis(Against.UNINTERRUPTED, (step + 1, step + later))]
        if own.rows != due.rows and (other := [n for n, each in enumerate(whole, 1) if each.rows == own.rows]):
            repeats = f"step {step + later} trains on the rows of step {other[0]}"
            if not is_hurried:
                yield Kind.DATA, f"the data differs: {repeats}"
            evidence.notes.append(f"after resuming, {repeats}, perhaps since an epoch was cut; try a small data set")
            return
        if not same_rates(own.learning_rates, due.learning_rates) and not is_hurried:
            rates = f"{in_words(own.learning_rates)}, against {in_words(due.learning_rates)}"
            yield Kind.LEARNING_RATE, f"the learning rate is {rates} in step {step + later} of the uninterrupted run"
        losses = list(zip(own.losses, due.losses, strict=False))
        if is_exact and own.rows != due.rows:
            yield Kind.DATA, f"the data differs: step {step + later} has other rows than in the uninterrupted run"
        for loss, expected in losses if is_exact else ():
            if abs(loss - expected) > tolerances.loss * max(1.0, abs(expected)):
                yield (
                    Kind.LOSS,
                    f"the loss is {loss:.7g}, against {expected:.7g} in step {step + later} of the uninterrupted run",
                )
        is_same_loss = is_exact or all(math.isclose(*pair, rel_tol=FP32.loss / 10) for pair in losses)
        if not is_same_loss and own.rows == due.rows and (name := _other_frozen_weight(own, due)):
            lost = f"the frozen weight {name} is not that of the uninterrupted run; save and load its model"
            yield Kind.FROZEN_WEIGHTS, f"step {step + later} has another loss on the same rows, and {lost}"
        if own.rows != due.rows or is_hurried or not is_same_loss:
            why = "has other rows" if own.rows != due.rows else "has another loss, as other random numbers would give"
            why = "follows an epoch that was cut" if is_hurried else why
            evidence.notes.append(f"the resumed run was compared only up to step {step + later}, which {why}")
            return
        both = (_update(resumed, later, rank), _update(first, step + later, rank))
        # A first pass without gradients leaves some of FSDP's weights gathered, and their start is not known by shard.
        updates = [{key: side[key] for key in both[0].keys() & both[1].keys()} for side in both]
        size, floor = total_norm(updates[1]), 1e-6 * total_norm(first.weights(step, rank))
        share = tolerances.parameter if is_exact else _UPDATE[recording.uses_16_bits]
        if all(updates) and (gap := distance(*updates)) > share * size + floor:
            away = f"the update of step {step + later} is {gap / (size or gap):.2%} away from the uninterrupted run's"
            yield (
                Kind.UPDATE,
                f"{away}, although the loss is the same; save the optimizer's state, and load it on every rank",
            )


def _other_frozen_weight(own: Update, due: Update) -> str | None:
    pairs = {
        key: (numpy.array(own.frozen[key]), numpy.array(due.frozen[key])) for key in due.frozen if key in own.frozen
    }
    apart = (key for key, (one, other) in pairs.items() if norm(one - other) > _STORED_ROUNDING / 2 * norm(other))
    return next(map(shown_name, apart), None)


def _other_start(start: Tensors, saved: Tensors, initial: Tensors, rounding: float) -> Iterator[tuple[str, str]]:
    keys = [key for key in saved if key in start]
    moved = [key for key in keys if key in initial and norm(saved[key] - initial[key]) > 1e-6 * norm(saved[key])]
    if moved and not any(norm(start[key] - initial[key]) for key in moved):
        yield Kind.STARTING_VALUE, "the run starts over: the starting value of each weight is that before training"
    if apart := [key for key in keys if norm(start[key] - saved[key]) > rounding * norm(saved[key])]:
        others = f" and {len(apart) - 1} more parameters" if apart[1:] else ""
        yield Kind.STARTING_VALUE, f"the starting value of {shown_name(apart[0])}{others} is not the one that was saved"


def _update(timeline: Timeline, step: int, rank: int) -> Tensors:
    before, after = timeline.weights(step - 1, rank), timeline.weights(step, rank)
    return {key: after[key] - before[key] for key in after if key in before}
