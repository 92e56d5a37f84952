"""Which ranks of a command were given the same rows, and which recorded batches a replay gets."""

from __future__ import annotations

from samestep.checks.commands.steps import recording_of
from samestep.checks.run import FinishedRun
from samestep.records.recording import Dealing, Feed, batch_name


def model_groups(run: FinishedRun) -> list[list[int]]:
    """Return the sets of ranks that compute one forward pass together. Under plain data parallelism each has one."""
    groups = [{rank} for rank in range(len(run.traces))]
    for rank in range(len(run.traces)):
        peers = {rank, *recording_of(run, rank).peers}
        joined = set().union(*(group for group in groups if group & peers))
        groups = [*(group for group in groups if not group & peers), joined]
    return sorted(map(sorted, groups))


def replicas_of(run: FinishedRun) -> list[list[int]]:
    """Return the sets of ranks that work on the same rows. One that was given nothing works on those of its peers."""
    replicas: list[list[int]] = []
    for group in model_groups(run):
        found: list[tuple[list[int], dict[str, int]]] = []
        for rank in group:
            given = recording_of(run, rank).given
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
    drawn = [each.drawn for replica in replicas for each in recording_of(run, replica[0]).samples]
    shifts = {rank: number for number, replica in enumerate(replicas) for rank in replica}
    return [shifts[rank] for rank in sorted(shifts)] if len(set(drawn)) < len(drawn) and replicas[1:] else []


def feeds_for(run: FinishedRun, dealing: Dealing, rank: int = 0) -> list[Feed]:
    """Return the batches for each iteration over a loader. Each rank counts its own, since one may also evaluate."""
    readers = [next((r for r in replica if recording_of(run, r).passes), replica[0]) for replica in dealing.replicas]
    feeds = []
    for position, first in enumerate(recording_of(run, rank).passes):
        batches: dict[tuple[int, int], list[str]] = {}
        for number, turn in enumerate(dealing.turns):
            for reader in (readers[replica] for replica in turn):
                for own in recording_of(run, reader).passes[position : position + 1]:
                    for index, step in enumerate(own.steps):
                        place = step if dealing.is_merged else index, number
                        batches.setdefault(place, []).append(batch_name(reader, own.ordinal, index))
        feeds.append(Feed([batches[place] for place in sorted(batches)], first.exhausted, first.ordinal))
    return feeds
