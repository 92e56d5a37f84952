"""`export`: every tensor that the run saves is whole, and is the weight that its ranks had at that moment."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath

import numpy

from samestep.checks.compare.saves import against_one_process, reloaded
from samestep.checks.compare.tensors import Tensors, norm
from samestep.checks.run import Evidence
from samestep.checks.timeline import Timeline
from samestep.records.finding import Finding
from samestep.records.timeline import Entry, Save, SavedTensor, is_same_name

#: A digest's norm only nears its tensor's, so a gap must exceed the rounding by this factor.
_MARGIN = 4
_16_BITS = 2.0**-8


def check(evidence: Evidence) -> list[Finding]:
    if evidence.run.intent.export and not evidence.run.failure:
        has_saved = evidence.run.timeline.of("save")
        return (_against_the_ranks(evidence) if has_saved else []) or reloaded(evidence)
    return _against_the_ranks(evidence) or against_one_process(evidence)


def _against_the_ranks(evidence: Evidence) -> list[Finding]:
    timeline, ranks = evidence.run.timeline, len(evidence.run.recordings)
    by_step: dict[int, list[tuple[Entry, Save]]] = collections.defaultdict(list)
    accesses = ((entry.step, entry.access) for entry in timeline.of("access") if entry.access)
    placeholders = {(step, access.path) for step, access in accesses if access.action == "removes"}
    for entry in timeline.of("save"):
        if entry.save and (entry.save.count or (entry.step, entry.save.path) not in placeholders):
            by_step[entry.step].append((entry, entry.save))
    if not by_step:
        raise evidence.lacking("the run saved no tensor")
    for step, saves in sorted(by_step.items()):
        trained, initial = timeline.whole_weights(step, ranks), timeline.whole_weights(0, ranks)
        for entry, save in saves:
            is_one_of_shards = any(other.rank != entry.rank and _are_siblings(save, each) for other, each in saves)
            faults = [] if is_one_of_shards else [*_not_whole(save), *_wrongly_gathered(save, trained)]
            faults += _zeroed(save, trained, initial)
            for kind, words in faults[:1]:
                place = entry.location, entry.source
                return [Finding("export", f"{save.path} {words}", *place, kind, entry.rank, step, stage="weights")]
    return list(_wrongly_converted(timeline, [timeline.whole_weights(step, ranks) for step in by_step], ranks))[:1]


def _are_siblings(one: Save, other: Save) -> bool:
    """Each rank may save its own shards, under a path or a name that differs from the others' by a number."""
    pairs = (one.path, other.path), (PurePath(one.path).name, PurePath(other.path).name)
    return any(own != theirs and re.sub(r"\d+", "", own) == re.sub(r"\d+", "", theirs) for own, theirs in pairs)


def _wrongly_converted(timeline: Timeline, checkpoints: list[Tensors], ranks: int) -> Iterator[Finding]:
    """A program after the training may turn a checkpoint into a model, as DeepSpeed's zero_to_fp32.py does."""
    later = [entry for entry in timeline.entries if not entry.is_first_stage]
    if any(entry.update for entry in later) or not (
        checkpoints := [each for each in checkpoints if each and each.keys() >= checkpoints[0].keys()]
    ):
        return
    for entry, save in ((entry, entry.save) for entry in later if entry.save):
        names = ([name for name in checkpoints[0] if is_same_name(each.key, name)] for each in save.tensors)
        # A checkpoint may hold more digits than the weights that it was made beside.
        named = zip(save.tensors, names, strict=True)
        tensors = [replace(each, weight=found[0], rounding=_16_BITS) for each, found in named if len(found) == 1]
        save = replace(save, tensors=tensors)
        wrong = min(([t for t in tensors if not _is_near(t, each[t.weight])] for each in checkpoints), key=len)
        faults = [*_zeroed(save, checkpoints[-1], timeline.whole_weights(0, ranks))]
        if 0 < len(wrong) < len(tensors):  # an average of checkpoints, say, equals none of them anywhere
            faults.append(("values", f"has other values of {wrong[0].key}{_others(wrong, save)} than the ranks saved"))
        for kind, words in faults:
            yield Finding("export", f"{save.path} {words}", entry.location, entry.source, kind, stage="weights")


def _zeroed(save: Save, trained: Tensors, initial: Tensors) -> Iterator[tuple[str, str]]:
    has_values = {name for name in trained if norm(trained[name]) and name in initial and norm(initial[name])}
    if zeros := [each for each in save.tensors if each.digest and not any(each.digest) and each.weight in has_values]:
        yield "zeros", f"holds only zeros for {zeros[0].key}{_others(zeros, save)}"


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
    if save.follows_step and all(tensor.has_own_part for tensor in save.tensors if tensor.is_trained):
        wrong = [each for each in save.tensors if each.weight in trained and not _is_near(each, trained[each.weight])]
        if wrong:
            yield "values", f"differs from what the other ranks hold of {wrong[0].key}{_others(wrong, save)}"


def _is_near(tensor: SavedTensor, digest: numpy.ndarray) -> bool:
    return norm(numpy.array(tensor.digest) - digest) <= _MARGIN * max(tensor.rounding, 1e-6) * norm(digest)


def _others(tensors: list[SavedTensor], save: Save) -> str:
    return f" and {len(tensors) - 1} more of its {save.count} tensors" if tensors[1:] else ""
