"""`files`: no two ranks use one path, where one of them changes it, without a collective between them."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from samestep.checks.run import Evidence, FinishedRun, NothingToCompare
from samestep.checks.timeline import Timeline
from samestep.records.finding import Finding
from samestep.records.timeline import Access, Entry

_Use = tuple[Entry, Access]


def check(evidence: Evidence) -> list[Finding]:
    if len(evidence.run.recordings) == 1:
        raise NothingToCompare("one process has no peer to race with")
    findings = list(races(evidence.run.timeline))
    # Ranks that only write the same small file mostly write the same bytes.
    harmless = [finding for finding in findings if finding.kind == "writes and writes"]
    evidence.notes += [f"{finding.message}, at {finding.location}" for finding in harmless[:1]]
    evidence.notes += itertools.islice(_across_nodes(evidence.run), 1)
    return [finding for finding in findings if finding not in harmless][:1]


def _across_nodes(run: FinishedRun) -> Iterator[str]:
    """Yield a note on each read of what only other nodes wrote. That works here, and on a shared file system."""
    nodes = {recording.rank: recording.node for recording in run.recordings}
    uses = [(entry, entry.access) for entry in run.timeline.of("access") if entry.access]
    writers: dict[str, dict[int, Entry]] = collections.defaultdict(dict)
    for entry, access in (use for use in uses if use[1].action not in ("reads", "removes")):
        writers[access.target or access.path][nodes.get(entry.rank, 0)] = entry
    for entry, access in (use for use in uses if use[1].action == "reads"):
        places = [str(path) for path in (PurePath(access.path), *PurePath(access.path).parents)]
        by_node = {node: writer for place in places for node, writer in writers.get(place, {}).items()}
        if by_node and nodes.get(entry.rank, 0) not in by_node:
            yield (
                f"rank {entry.rank} reads {access.path} at {entry.location}, which only another node wrote, at "
                f"{by_node[min(by_node)].location}; that needs a file system which the nodes share"
            )


def races(timeline: Timeline) -> Iterator[Finding]:
    return itertools.starmap(_finding, _racing(timeline))


def raced(timeline: Timeline, findings: Sequence[Finding]) -> list[Entry]:
    """Return the accesses that these findings are about."""
    return [entry for pair in _racing(timeline) if _finding(*pair) in findings for entry, _ in pair]


def _racing(timeline: Timeline) -> Iterator[tuple[_Use, _Use]]:
    """Each pair of lines once. An access that follows any other wait may be ordered by it, and is left out."""
    between: dict[int, list[_Use]] = collections.defaultdict(list)
    for entry in timeline.of("access"):
        if entry.access and not entry.access.waits and entry.access.barriers:
            between[entry.access.barriers].append((entry, entry.access))
    told = set()
    for uses in between.values():
        changing: dict[str, list[_Use]] = collections.defaultdict(list)
        for use in (use for use in uses if use[1].action != "reads"):
            changing[use[1].path].append(use)
        saved = {access.path for _, access in uses if access.action == "saves"}
        # A file that is renamed into place is whole once it is there, so a rank that looks for it first is safe.
        placed = {access.target: (entry, access) for entry, access in uses if access.target and access.path in saved}
        for other in uses:
            above = (use for parent in PurePath(other[1].path).parents for use in changing.get(str(parent), ()))
            moved = (use for use in above if use[1].action in ("renames", "removes"))
            is_early = other[1].action == "reads" and not other[1].was_looked_for and other[1].path in placed
            early = [placed[other[1].path]] if is_early else []
            for one in itertools.chain(changing.get(other[1].path, ()), moved, early):
                if (
                    one[0].rank != other[0].rank
                    and (lines := frozenset(u[0].location for u in (one, other))) not in told
                ):
                    told.add(lines)
                    yield one, other


def _finding(one: _Use, other: _Use) -> Finding:
    (entry, access), (other_entry, other_access) = one, other
    what = "it" if other_access.path == access.path else other_access.path
    message = (
        f"rank {entry.rank} {access.action} {access.path} while rank {other_entry.rank} {other_access.action} {what}, "
        "with no collective between them"
    )
    details = tuple((f"rank {each.rank}", f"at {each.location}   {each.source}") for each in (entry, other_entry))
    kind = " and ".join(sorted((access.action, other_access.action)))
    return Finding("files", message, entry.location, entry.source, kind, step=entry.step or None, details=details)
