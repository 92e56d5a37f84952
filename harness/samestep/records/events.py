"""What the processes of a run tell the supervisor, and what the supervisor concludes from it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from samestep.records.finding import Finding

EventKind = Literal[
    "started",
    "equipped",  # the process has imported torch, and has been given its devices
    "fetching",  # the loop has taken its first batch
    "training",  # the process has begun its first forward pass
    "testing",  # the process runs a pytest session, whose tests answer for the ranks that they start
    "progress",  # `text` says how far a long run has come
    "changed",  # samestep has altered something, which `text` describes
    "raised",  # a device rule was broken, and the program may yet catch the error
    "violation",  # a device rule was broken, and the program went on or lost only a thread
    "failed",  # an exception ended the process
    "unsupported",  # this stack has no way to run the job
    "misconfigured",  # the job's own settings are wrong
    "compared",  # the rank has recorded the steps that are compared, and goes on with its run
    "finished",  # the rank has recorded all that it was asked to, and waits to be stopped
    "exiting",  # the process is ending in any other way
    "reaped",  # its parent has learnt the exit status of the process
]
#: Whose fault an exception is: the program's, a peer's that went away, a taken port's, the machine's, or
#: samestep's, which cannot run what the program asked for. A sandbox may be behind the last two: the system refused
#: a write, or a file, a connection or another program failed in some other way.
Cause = Literal["program", "peer", "port", "machine", "refusal", "denied", "outside"]


@dataclass(frozen=True)
class Event:
    """One thing that happened to one process."""

    kind: EventKind
    pid: int
    #: Seconds since the epoch. The earliest failure is the cause; later ones are mostly its echo.
    time: float
    finding: Finding | None = None
    #: The exception's whole text, how the process is ending, or the interpreter that has started.
    text: str = ""
    cause: Cause = "program"
    rank: int | None = None
    #: The same for the ranks of one attempt of one torchrun, which is how a rank that never joined is known.
    launch: str | None = None
    #: A started process gives the id of the pytest process whose tests started it.
    suite: int | None = None
    #: A finished rank gives the number of ranks that have to finish.
    world_size: int = 1
    #: A rank whose steps are compared gives the time that the rest of its run may take.
    seconds: float = 0.0
    #: A reaped process has its exit status, or the negative of the signal that ended it.
    status: int | None = None
    #: Whether the process had started CUDA by then.
    used_gpu: bool = False
    #: The exception was raised within a call that saves.
    was_saving: bool = False


@dataclass(frozen=True)
class Outcome:
    """How a run ended."""

    #: The first cause of an early end, or None if the run did all that it was asked to.
    failure: Finding | None = None
    #: Every broken device rule, mismatched collective and timeout that was seen.
    findings: list[Finding] = field(default_factory=list)
    #: The exit status of the launcher or the command, or None if samestep stopped it.
    exit_status: int | None = None
    unsupported: str | None = None
    misconfigured: str | None = None
    changed: list[str] = field(default_factory=list)
    #: The Python interpreters that the run's processes ran in.
    interpreters: list[str] = field(default_factory=list)
    imported_torch: bool = False
    #: Some process had joined a process group.
    had_ranks: bool = False
    began_training: bool = False
    #: When the ranks' code began to be imported. A source file that changed later may not be the one that ran.
    imported_at: float = 0.0
    used_gpu: bool = False
    #: The mechanism that confined a checked command, and the hosts that it kept the command from.
    sandbox: str | None = None
    blocked: list[str] = field(default_factory=list)
    took_batch: bool = False
    #: Whose fault the first exception was.
    cause: Cause = "program"
    was_saving: bool = False
    #: All ranks had recorded their steps, so whatever ended it later has left those whole.
    has_compared_steps: bool = False
    #: Why such a run could not go on, where that says nothing about the command.
    obstacle: str | None = None

    @property
    def completed(self) -> bool:
        return not (self.failure or self.unsupported or self.misconfigured)
