"""What `samestep exec` tells every Python process of a program, and what each tells it back."""

from __future__ import annotations

from dataclasses import dataclass

from samestep.records.finding import Finding

MAX_GPUS = 64
#: Holds the `Instructions` as JSON.
INSTRUCTIONS_VARIABLE = "SAMESTEP_EXEC"
#: Each process appends `Event`s to a file named by its id and this, and dumps its stacks into one with the other.
EVENTS_SUFFIX = ".events"
STACKS_SUFFIX = ".stacks"


@dataclass(frozen=True)
class Instructions:
    folder: str
    #: `virtual` or `cuda`.
    devices: str
    gpus: int
    keep_going: bool


@dataclass(frozen=True)
class Event:
    #: `started`; `raised` for a broken rule that the program may yet catch; `violation` for one that it went on from
    #: or that ended a thread; `failed` for the exception that ended the process; `exiting` for any other end.
    kind: str
    finding: Finding | None = None
    #: The exception's whole text, or how the process is ending.
    text: str = ""
    #: The failure is only the echo of another rank's.
    lost_peer: bool = False
    #: As the launcher numbered the process.
    rank: int | None = None
    #: The same for the ranks of one attempt of one torchrun, which is how a rank that never joined is known.
    launch: str | None = None
