"""Which ranks of a run were given the same rows, and which recorded batches a replay gets."""

from __future__ import annotations

from samestep.checks.run import FinishedRun
from samestep.records.replay import Dealing, Feed, batch_name


def model_groups(run: FinishedRun) -> list[list[int]]:
    """Return the sets of ranks that compute one forward pass together. Under plain data parallelism each has one."""
    groups = [{rank} for rank in range(len(run.recordings))]
    for rank in range(len(run.recordings)):
        peers = {rank, *run.recordings[rank].peers}
        joined = set().union(*(group for group in groups if group & peers))
        groups = [*(group for group in groups if not group & peers), joined]
    return sorted(map(sorted, groups))


def replicas_of(run: FinishedRun) -> list[list[int]]:
    """Return the sets of ranks that work on the same rows."""
    return model_groups(run) if run.recording.shares_batches_in_turn else readers_of(run)


def readers_of(run: FinishedRun) -> list[list[int]]:
    """Return the sets of ranks that were given the same rows. One that was given nothing counts with its peers."""
    replicas: list[list[int]] = []
    for group in model_groups(run):
        found: list[tuple[list[int], dict[str, int]]] = []
        for rank in group:
            given = run.recordings[rank].given
            alike = (each for each in found if all(each[1].get(key, value) == value for key, value in given.items()))
            if not (replica := next(alike, None)):
                found.append(replica := ([], {}))
            replica[0].append(rank)
            replica[1].update(given)
        replicas += [ranks for ranks, _ in found]
    return sorted(replicas)


def sample_shifts(run: FinishedRun) -> list[int]:
    """Ranks that share a seed may draw the same tokens for different prompts, which would hide any mix-up between them.

    Returns for each rank by how many rows a replay moves its samples on, or nothing if they differ already.
    """
    replicas = replicas_of(run)
    drawn = [each.drawn for replica in replicas for each in run.recordings[replica[0]].samples]
    shifts = {rank: number for number, replica in enumerate(replicas) for rank in replica}
    return [shifts[rank] for rank in sorted(shifts)] if len(set(drawn)) < len(drawn) and replicas[1:] else []


def feeds_for(run: FinishedRun, dealing: Dealing, rank: int = 0) -> list[Feed]:
    """Return the batches for each iteration over a loader. Each rank counts its own, since one may also evaluate."""
    taken = [_batches_of(run, replica) for replica in dealing.replicas]
    feeds = []
    for position, first in enumerate(run.recordings[rank].passes):
        batches: dict[tuple[int, int], list[str]] = {}
        for number, turn in enumerate(dealing.turns):
            for own in (own for replica in turn for own in taken[replica][position : position + 1]):
                for index, (name, step) in enumerate(own):
                    # A trainer that samples gets the whole step's rows anew for each micro-batch.
                    if not (dealing.is_merged and run.recording.samples and index in first.repeats):
                        batches.setdefault((step if dealing.is_merged else index, number), []).append(name)
        feeds.append(Feed([batches[place] for place in sorted(batches)], first.exhausted, first.ordinal))
    return feeds


def _batches_of(run: FinishedRun, replica: list[int]) -> list[list[tuple[str, int]]]:
    """Return for each iteration the names of a replica's batches, each with the step that trained on it."""
    reader = next((rank for rank in replica if run.recordings[rank].passes), replica[0])
    recording = run.recordings[reader]
    if not recording.shares_batches_in_turn or len(replica) == 1:
        return [[(batch_name(reader, own.ordinal, i), s) for i, s in enumerate(own.steps)] for own in recording.passes]
    steps = (number for number, step in enumerate(recording.steps, 1) for _ in step.micro_batches)
    return [
        [
            (batch_name(rank, own.ordinal, i), next(steps, 0) or len(recording.steps) + 1)
            for i in range(len(own.steps))
            for rank in replica
        ]
        for own in recording.passes
    ]
