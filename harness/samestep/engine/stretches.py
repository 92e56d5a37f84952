"""The rehearsal as a reader sees it: what each rank did between the collectives that all of them passed."""

from __future__ import annotations

import bisect
import collections
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from samestep.checks.files import raced
from samestep.checks.run import FinishedRun
from samestep.launch.collectives import Journal, unmatched_calls
from samestep.records import codec
from samestep.records.collective import JOURNAL_SUFFIX, Collective, Member
from samestep.records.finding import Finding
from samestep.records.timeline import Entry

#: A Trainer's checkpoint has dozens of files, and a rehearsal may have hundreds of stretches.
_MOST_FILES, _MOST_STRETCHES = 3, 16
_MILESTONES = ("epoch_end", "evaluation", "stopped")
_ACTIONS = ("reads", "writes", "saves", "renames", "removes")


@dataclass(frozen=True)
class Moment:
    """One thing that a rank did."""

    #: `steps`, `epoch_end`, `evaluation`, an action on a file, or `more_files`. A rank's last may be `waits`, `absent`,
    #: `hangs`, `crashes`, `stopped` or `exit`.
    kind: str
    #: A path, a collective or an error.
    subject: str = ""
    steps: tuple[int, int] | None = None
    location: str | None = None
    #: A finding is about this moment.
    is_fault: bool = False


@dataclass(frozen=True)
class Stretch:
    """The time between two collectives over all ranks, or several such times in which they only took steps."""

    #: By rank.
    moments: list[list[Moment]]
    #: The number of collectives that all ranks passed since the stretch before, and the last of them.
    collectives: int = 0
    collective: str = ""
    #: The number of stretches before this one that were left out, for their size.
    left_out: int = 0

    @property
    def has_only_steps(self) -> bool:
        return all(moment.kind == "steps" for own in self.moments for moment in own)

    @property
    def has_fault(self) -> bool:
        return any(moment.is_fault for own in self.moments for moment in own)


def stretches_of(run: FinishedRun, findings: Sequence[Finding], *, has_exited: bool) -> list[Stretch]:
    """Ranks are lined up by their collectives, since only those order them: a race shows even if it did not strike."""
    entries = sorted((entry for entry in run.timeline.entries if entry.is_first_stage), key=lambda entry: entry.time)
    calls = _calls_by_rank(run, next((entry.time for entry in entries if entry.kind == "update"), math.inf))
    ranks = range(max([*(member.rank for member in calls), *(entry.rank for entry in entries)], default=-1) + 1)
    waits = _unmatched(calls) if run.failure else {}
    shared: dict[int, list[Collective]] = {rank: [] for rank in ranks}
    for member, own in calls.items():
        end = waits[member.rank].time if member.rank in waits else math.inf
        shared[member.rank] = [c for c in own if len(c.ranks) == len(ranks) and c.peer is None and c.time < end]
    passed: list[Collective] = min(shared.values(), key=len, default=[])

    by_count: dict[int, list[list[Moment]]] = collections.defaultdict(lambda: [[] for _ in ranks])
    racing, folder = raced(run.timeline, findings), run.job.command.folder + os.sep
    changes = [entry.access for entry in entries if entry.access and entry.access.action != "reads"]
    changed = {path for access in changes for path in (access.path, access.target)}
    for entry in (each for each in entries if each.rank not in waits or each.time < waits[each.rank].time):
        is_fault = any(entry is each for each in racing)
        is_idle_read = entry.access and entry.access.path not in changed and not is_fault
        if not is_idle_read and (moment := _moment(entry, is_fault=is_fault)):
            count = bisect.bisect(shared[entry.rank], entry.time, key=lambda call: call.time)
            by_count[min(count, len(passed))][entry.rank].append(_seen_from(folder, moment))
    for rank in ranks:
        if last := _last_moment(run.failure, rank, waits) or (Moment("exit") if has_exited else None):
            by_count[len(passed)][rank].append(_seen_from(folder, last))
    return _shortened(list(_joined(by_count, passed)))


def _calls_by_rank(run: FinishedRun, first_step: float) -> dict[Member, list[Collective]]:
    """Return the journals of the world that took the first step. A command may start several, one after another."""
    journals = {}
    for file in run.folder.journals.glob(f"*{JOURNAL_SUFFIX}"):
        # A process that was stopped may have left half a line.
        if len(lines := file.read_text(encoding="utf-8").split("\n")[:-1]) > 1:
            journals[codec.loads(Member, lines[0])] = [codec.loads(Collective, line) for line in lines[1:]]
    starts = [(calls[0].time, member.world) for member, calls in journals.items() if calls[0].time < first_step]
    return {member: calls for member, calls in journals.items() if starts and member.world == max(starts)[1]}


def _unmatched(calls: dict[Member, list[Collective]]) -> dict[int, Collective]:
    journals = {member.rank: Journal(member) for member in calls}
    for member, own in calls.items():
        for call in own:
            journals[member.rank].add(call)
    return unmatched_calls(journals)


def _moment(entry: Entry, *, is_fault: bool) -> Moment | None:
    if entry.kind == "update":
        return Moment("steps", steps=(entry.step, entry.step))
    if used := entry.access or entry.save:
        kind = entry.access.action if entry.access else "saves"
        return Moment(kind, used.path, location=entry.location if is_fault else None, is_fault=is_fault)
    return Moment(entry.kind) if entry.kind in _MILESTONES else None


def _seen_from(folder: str, moment: Moment) -> Moment:
    location = moment.location and moment.location.removeprefix(folder)
    return replace(moment, subject=moment.subject.removeprefix(folder), location=location)


def _last_moment(failure: Finding | None, rank: int, waits: dict[int, Collective]) -> Moment | None:
    if not failure:
        return None
    is_stuck = failure.check in ("collectives", "timeout")
    if not is_stuck and failure.rank == rank:
        return Moment("crashes", failure.message, location=failure.location, is_fault=True)
    if call := waits.get(rank):
        own = (place for place in call.locations if place.startswith("/"))  # libraries are named from their package
        return Moment("waits", call.kind, location=next(own, next(iter(call.locations), None)), is_fault=is_stuck)
    if failure.check == "timeout":
        return Moment("hangs", dict(failure.details).get(f"rank {rank}", ""), is_fault=True)
    is_awaited = any(rank in call.ranks for call in waits.values())
    return Moment("absent", is_fault=True) if is_stuck and is_awaited else None


def _joined(by_count: dict[int, list[list[Moment]]], passed: list[Collective]) -> Iterator[Stretch]:
    held, before = None, 0
    for count, moments in sorted(by_count.items()):
        stretch = Stretch(list(map(_condensed, moments)), count - before, passed[count - 1].kind if count else "")
        before = count
        if held and held.has_only_steps and stretch.has_only_steps:
            held = replace(held, moments=[_condensed(a + b) for a, b in zip(held.moments, moments, strict=True)])
            continue
        yield from [held] if held else []
        held = stretch
    yield from [held] if held else []


def _condensed(moments: list[Moment]) -> list[Moment]:
    """Join steps that follow each other, and keep only the first uses of files, with any that is at fault."""
    faults = {(moment.kind, moment.subject) for moment in moments if moment.is_fault}
    kept: list[Moment] = []
    files = 0
    for moment in dict.fromkeys(moments):
        if moment.steps and kept and (earlier := kept[-1].steps):
            kept[-1] = replace(moment, steps=(earlier[0], moment.steps[1]))
        elif moment.is_fault or moment.kind not in _ACTIONS:
            kept.append(moment)
        elif (moment.kind, moment.subject) not in faults and (files := files + 1) <= _MOST_FILES + 1:
            kept.append(moment if files <= _MOST_FILES else Moment("more_files"))
    return kept


def _shortened(stretches: list[Stretch]) -> list[Stretch]:
    """Keep the start, the end, and each fault."""
    kept, left_out, half = [], 0, _MOST_STRETCHES // 2
    for number, stretch in enumerate(stretches):
        if half <= number < len(stretches) - half and not stretch.has_fault:
            left_out += 1
        else:
            kept.append(replace(stretch, left_out=left_out))
            left_out = 0
    return kept
