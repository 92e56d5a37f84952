"""The journal of a rank's collectives: a `Member` on the first line of its file, then one `Collective` a line."""

from __future__ import annotations

from dataclasses import dataclass, field
from time import time

JOURNAL_SUFFIX = ".collectives"


@dataclass(frozen=True)
class Member:
    """One process's place in a world, which is the set of ranks that joined one `init_process_group`."""

    #: An id that is the same in every process of this world, and in no other.
    world: str
    rank: int
    pid: int


@dataclass(frozen=True)
class Collective:
    """One rank's call of a collective.

    It is written before the call is entered, so it survives the hang or abort that a disagreement causes.
    """

    #: The name of the collective, as `torch.distributed` spells it.
    kind: str
    group: str
    #: The group's ranks. Every rank in this record is a rank of the world.
    ranks: tuple[int, ...]
    #: The shapes that must be the same on every rank.
    shapes: tuple[tuple[int, ...], ...] = ()
    dtypes: tuple[str, ...] = ()
    root: int | None = None
    reduction: str | None = None
    #: For `all_to_all`, the number of elements going to and coming from each of `ranks`.
    sends: tuple[int, ...] = ()
    receives: tuple[int, ...] = ()
    #: For `send` and `recv`. A `recv` from any rank has no peer.
    peer: int | None = None
    tag: int = 0
    #: The caller is known to wait for the collective before doing anything else.
    blocking: bool = False
    #: The `file:line` of each library and of each function of the user's that led to the call, innermost first.
    locations: tuple[str, ...] = ()
    #: The code at the first of `locations`.
    source: str | None = None
    #: Seconds since the epoch.
    time: float = field(default_factory=time, compare=False)
