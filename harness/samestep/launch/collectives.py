"""Ranks must enter the same collectives in the same order, and stay until the others have.

A disagreement makes the backend hang, abort or return garbage, and a rank that leaves makes its peers fail with a
lost connection. So a disagreement outranks any crash. A departure outranks its peers' crashes, but not the
leaver's own error.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from samestep.records.collective import Collective, Member
from samestep.records.finding import Finding
from samestep.records.source import source_line

#: A sequence of calls that ranks must enter in one order: those of a group, or of a sender, a receiver and a tag.
Channel = tuple[str, tuple[int, ...]]
#: The calls that make up one collective, by rank.
Round = dict[int, Collective]

DEPARTURE = "rank left"
_SHOWN_LINES = 5


@dataclass
class Journal:
    """The collectives that one rank has entered, by channel."""

    member: Member
    channels: dict[Channel, list[Collective]] = field(default_factory=dict)
    latest: Collective | None = None
    #: The rank has called `recv` without a source, so the backend decides which message goes to which call.
    receives_from_anyone: bool = False
    #: Every line that has led to one of its collectives.
    lines: set[str] = field(default_factory=set)

    def add(self, call: Collective) -> None:
        self.latest = call
        self.lines.update(call.locations)
        if call.kind not in ("send", "recv"):
            self.channels.setdefault((call.group, call.ranks), []).append(call)
        elif call.peer is None:
            self.receives_from_anyone = True
        elif call.peer != self.member.rank:
            ends = (self.member.rank, call.peer) if call.kind == "send" else (call.peer, self.member.rank)
            self.channels.setdefault((f"{call.group} tag {call.tag}", ends), []).append(call)


def check(journals: Mapping[int, Journal], exited: Mapping[int, str | None]) -> list[Finding]:
    """Return the first fault in one world, if there is any. Later faults only follow from it.

    `journals` and `exited` are by rank. `exited` says how or where each rank ended, if that is known.
    """
    rounds = [(ranks, entered) for channel in _channels(journals) for ranks, entered in _rounds(journals, channel)]
    waits = [(entered, [rank for rank in ranks if rank not in entered]) for ranks, entered in rounds]
    waits = [(entered, missing) for entered, missing in waits if missing]
    finding = (
        next(filter(None, (_disagreement(entered, journals) for _, entered in rounds)), None)
        or _departure(journals, waits, exited)
        or _deadlock(journals, waits)
    )
    return [finding] if finding else []


def unmatched_calls(journals: Mapping[int, Journal]) -> Round:
    """Return each rank's first call that a peer did not enter, or entered in another way."""
    calls = [
        (rank, call)
        for channel in _channels(journals)
        for ranks, entered in _rounds(journals, channel)
        if len(entered) < len(ranks) or _disagreement(entered, journals)
        for rank, call in entered.items()
    ]
    return dict(sorted(calls, key=lambda pair: -pair[1].time))


def forget_settled(journals: Mapping[int, Journal]) -> None:
    """Drop the rounds that every rank has entered, so that checking a long run again stays cheap."""
    for channel in _channels(journals):
        queues = [journals[rank].channels.get(channel, []) if rank in journals else [] for rank in channel[1]]
        settled = min(map(len, queues))
        for queue in queues:
            del queue[:settled]


def _channels(journals: Mapping[int, Journal]) -> list[Channel]:
    return list(dict.fromkeys(channel for journal in journals.values() for channel in journal.channels))


def _rounds(journals: Mapping[int, Journal], channel: Channel) -> Iterator[tuple[tuple[int, ...], Round]]:
    ranks = channel[1]
    queues = {rank: journals[rank].channels.get(channel, []) for rank in sorted(ranks) if rank in journals}
    for position in range(max(map(len, queues.values()), default=0)):
        entered = {rank: queue[position] for rank, queue in queues.items() if position < len(queue)}
        is_message = any(call.peer is not None for call in entered.values())
        if not (is_message and ranks[1] in journals and journals[ranks[1]].receives_from_anyone):
            yield ranks, entered


def _disagreement(entered: Round, journals: Mapping[int, Journal]) -> Finding | None:
    calls = list(entered.items())
    for position, (rank, call) in enumerate(calls):
        for other_rank, other in calls[position + 1 :] if call.sends or position == 0 else ():
            aspect = _difference(rank, call, other_rank, other)
            if aspect is not None:
                what = "a collective" if aspect == "kind" else call.kind
                message = (
                    f"{aspect} mismatch in {what}: rank {rank} entered {_describe(call)} "
                    f"but rank {other_rank} entered {_describe(other)}"
                )
                finding = _finding(f"{aspect} mismatch", message, call, _rows(entered))
                return _at_odd_line(finding, {rank: call, other_rank: other}, journals)
    return None


def _at_odd_line(finding: Finding, calls: Round, journals: Mapping[int, Journal]) -> Finding:
    """Of two ranks, blame the one that came by a line which the other never has, at the outermost such line."""
    (one, first), (other, second) = calls.items()
    sides = ((one, first, journals[other]), (other, second, journals[one]))
    odd = {
        rank: lines for rank, call, peer in sides if (lines := [at for at in call.locations if at not in peer.lines])
    }
    if len(odd) != 1:
        return finding
    ((rank, lines),) = odd.items()
    if not (own := [line for line in lines if line.startswith("/")]):
        return replace(finding, location=calls[rank].locations[0], source=calls[rank].source, rank=rank)
    file, _, number = own[-1].rpartition(":")
    return replace(finding, location=own[-1], source=source_line(file, int(number)), rank=rank)


def _difference(rank: int, call: Collective, other_rank: int, other: Collective) -> str | None:
    if call.kind != other.kind and call.peer is None:
        return "kind"
    if call.dtypes != other.dtypes:
        return "dtype"
    if len(call.shapes) != len(other.shapes) or not all(map(_same_layout, call.shapes, other.shapes)):
        return "shape"
    if call.sends and len(call.sends) == len(other.sends) == len(call.receives) == len(other.receives):
        here, there = call.ranks.index(rank), call.ranks.index(other_rank)
        if (call.sends[there], call.receives[there]) != (other.receives[here], other.sends[here]):
            return "shape"
    if call.root != other.root:
        return "root"
    return "reduction" if call.reduction and other.reduction not in (None, call.reduction) else None


def _same_layout(shape: Sequence[int], other: Sequence[int]) -> bool:
    """Whether two shapes lay out their elements alike.

    Backends move flat memory, so a flat buffer or an axis of length one is fine. (2, 3) against (3, 2) is not.
    """
    axes, other_axes = ([length for length in each if length != 1] for each in (shape, other))
    return math.prod(shape) == math.prod(other) and (axes == other_axes or len(axes) < 2 or len(other_axes) < 2)


def _departure(
    journals: Mapping[int, Journal], waits: Sequence[tuple[Round, list[int]]], exited: Mapping[int, str | None]
) -> Finding | None:
    for entered, missing in waits:
        gone = [rank for rank in missing if rank in exited]
        if gone:
            rank, call = next(iter(entered.items()))
            message = f"rank {gone[0]} exited while rank {rank} waits for it in {_describe(call)}"
            rows = [(f"rank {leaver}", _describe_exit(journals.get(leaver), exited[leaver])) for leaver in gone]
            return _finding(DEPARTURE, message, call, [*_rows(entered), *rows])
    return None


def _describe_exit(journal: Journal | None, how: str | None) -> str:
    latest = journal.latest if journal else None
    before = f"after {_describe(latest)} at {_where(latest)}" if latest else "before any collective"
    return f"{how or 'exited'}, {before}"


def _deadlock(journals: Mapping[int, Journal], waits: Sequence[tuple[Round, list[int]]]) -> Finding | None:
    """Find ranks that wait for each other in different groups."""
    stuck = {
        rank: (call, missing)
        for entered, missing in waits
        for rank, call in entered.items()
        if call.blocking and call is journals[rank].latest
    }
    while free := [rank for rank, (_, missing) in stuck.items() if not any(other in stuck for other in missing)]:
        for rank in free:
            del stuck[rank]
    if not stuck:
        return None
    calls = {rank: call for rank, (call, _) in sorted(stuck.items())}
    places = ", ".join(f"rank {rank} in {call.kind} of group {call.group}" for rank, call in calls.items())
    message = f"order mismatch: ranks wait for each other in different groups, {places}"
    return _finding("order mismatch", message, next(iter(calls.values())), _rows(calls))


def _describe(call: Collective) -> str:
    shapes = " ".join(dict.fromkeys(str(list(shape)) for shape in call.shapes))
    facts = [
        " ".join(filter(None, [*call.dtypes, shapes])),
        f"sending {list(call.sends)} and receiving {list(call.receives)} elements" if call.sends else None,
        call.reduction if call.reduction != "SUM" else None,
        None if call.root is None else f"root {call.root}",
        None if call.peer is None else f"peer {call.peer}",
    ]
    return f"{call.kind}({', '.join(filter(None, facts))})"


def _where(call: Collective) -> str:
    return ", called from ".join(call.locations[:_SHOWN_LINES]) or "an unknown line"


def _rows(entered: Round) -> list[tuple[str, str]]:
    return [(f"rank {rank}", f"{_describe(call)} at {_where(call)}") for rank, call in entered.items()]


def _finding(kind: str, message: str, call: Collective, rows: Sequence[tuple[str, str]]) -> Finding:
    return Finding("collectives", message, next(iter(call.locations), None), call.source, kind, details=tuple(rows))
