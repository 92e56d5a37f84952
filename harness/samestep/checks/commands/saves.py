"""Holding the tensors that a command saves against the weights that its ranks had at that moment."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator

import numpy

from samestep.checks.commands.steps import shown_name
from samestep.checks.commands.timeline import Timeline
from samestep.checks.gaps import norm
from samestep.checks.run import Evidence, NothingToCompare, Tensors
from samestep.records.finding import Finding
from samestep.records.timeline import Entry, Save, SavedTensor

#: A digest's norm only nears its tensor's, so a gap must exceed the rounding by this factor.
_MARGIN = 4


def check(evidence: Evidence) -> list[Finding]:
    timeline, ranks = evidence.run.timeline, len(evidence.run.traces)
    by_step: dict[int, list[tuple[Entry, Save]]] = collections.defaultdict(list)
    accesses = ((entry.step, entry.access) for entry in timeline.of("access") if entry.access)
    placeholders = {(step, access.path) for step, access in accesses if access.action == "removes"}
    for entry in timeline.of("save"):
        if entry.save and (entry.save.count or (entry.step, entry.save.path) not in placeholders):
            by_step[entry.step].append((entry, entry.save))
    if not by_step:
        raise NothingToCompare("the run saved no tensor")
    for step, saves in sorted(by_step.items()):
        trained, initial = _whole_weights(timeline, step, ranks), _whole_weights(timeline, 0, ranks)
        is_any_current = any(tensor.has_own_part for _, save in saves for tensor in save.tensors)
        for entry, save in saves:
            # Each rank may save its own shards, to a path of its own.
            is_one_of_shards = any(other.rank != entry.rank and s.path != save.path and s.tensors for other, s in saves)
            faults = [*([] if is_one_of_shards else _not_whole(save)), *_wrongly_gathered(save, trained)]
            faults += [] if is_any_current else _untrained(save, trained, initial)
            for kind, words in faults[:1]:
                place = entry.location, entry.source
                return [Finding("export", f"{save.path} {words}", *place, kind, entry.rank, step, stage="weights")]
    return []


def _not_whole(save: Save) -> Iterator[tuple[str, str]]:
    if not save.count and save.path.endswith(".safetensors"):
        yield "empty", "holds no tensor"
    if pieces := [tensor for tensor in save.tensors if math.prod(tensor.shape) != tensor.whole_size]:
        first, others = pieces[0], _others(pieces, save)
        if math.prod(first.shape):
            size = f"{math.prod(first.shape):,} of its {first.whole_size:,} elements"
            yield "shard", f"holds only one rank's shard of {first.key}{others}: {size}; gather the weights first"
        else:
            yield "empty", f"holds an empty tensor for {first.key}{others}; gather the weights first"


def _wrongly_gathered(save: Save, trained: Tensors) -> Iterator[tuple[str, str]]:
    """Only a file that has all of the saving rank's own parts is meant to hold the present weights."""
    if save.follows_step and all(tensor.has_own_part for tensor in save.tensors):
        wrong = [each for each in save.tensors if each.weight in trained and not _is_near(each, trained[each.weight])]
        if wrong:
            yield "values", f"differs from what the other ranks hold of {wrong[0].key}{_others(wrong, save)}"


def _untrained(save: Save, trained: Tensors, initial: Tensors) -> Iterator[tuple[str, str]]:
    known = [each for each in save.tensors if each.digest and each.weight in trained and each.weight in initial]
    is_initial = all(_is_near(each, initial[each.weight]) for each in known)
    if is_initial and (moved := [each for each in known if not _is_near(each, trained[each.weight])]):
        name = shown_name(moved[0].weight)
        yield "untrained", f"holds the weights from before training, although {name}{_others(moved, save)} changed"


def _is_near(tensor: SavedTensor, digest: numpy.ndarray) -> bool:
    return norm(numpy.array(tensor.digest) - digest) <= _MARGIN * max(tensor.rounding, 1e-6) * norm(digest)


def _others(tensors: list[SavedTensor], save: Save) -> str:
    return f" and {len(tensors) - 1} more of its {save.count} tensors" if tensors[1:] else ""


def _whole_weights(timeline: Timeline, step: int, ranks: int) -> Tensors:
    """Regions are added up. Nothing is known unless every rank has told of its own."""
    by_rank = [timeline.weights(step, rank) for rank in range(ranks)]
    parts = {key: digest for own in reversed(by_rank) for key, digest in own.items()} if all(by_rank) else {}
    whole: Tensors = {}
    for key, digest in parts.items():
        name, _, region = key.rpartition("@")
        if not region or f"{name}@" not in parts:
            whole[name] = whole.get(name, 0) + digest
    return whole
