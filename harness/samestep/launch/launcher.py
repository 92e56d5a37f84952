"""What every launcher offers."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Protocol

from samestep.records.events import Event, Outcome
from samestep.records.job import Job, RunFolder
from samestep.records.layout import Layout
from samestep.stacks.stack import Stack

#: How long a launcher may take to start its first rank.
START_SECONDS = 600
#: A Unix socket's path holds about 100 bytes, and data loader workers put theirs under the temporary folder.
LONGEST_TEMPORARY_FOLDER = 70


class Launch(abc.ABC):
    """The processes that a launcher has started for one job."""

    #: What started them, as a message names it.
    name: str
    #: When the process that imports the ranks' code was started, in seconds since the epoch.
    imported_at: float

    @abc.abstractmethod
    def status(self) -> int | None:
        """The exit status of whatever started the ranks, or None while it runs."""

    @abc.abstractmethod
    def stop(self) -> None:
        """Release what belongs to this launch alone."""

    def host_pid(self, pid: int) -> int | None:
        """Return this machine's id of the process that knows itself as `pid`."""
        return pid

    def concluded(self, outcome: Outcome, error: Event | None) -> Outcome:
        """Add what only the launch knows to the outcome of a run that has stopped. `error` is what made it fail."""
        return outcome


class Launcher(Protocol):
    """Starts the processes of jobs."""

    def start(self, stack: Stack, job: Job, folder: RunFolder, gpus: Sequence[str]) -> Launch:
        """Start a job on `gpus`, which are named as CUDA_VISIBLE_DEVICES takes them, node after node."""


def run_environment(layout: Layout, folder: RunFolder, gpus: Sequence[str], node: int = 0) -> dict[str, str]:
    """The variables that tie one node's processes to their GPUs and to their run's folder."""
    names = gpus if layout.shares_gpu else gpus[node * layout.gpus_per_node :]
    environment = {"CUDA_VISIBLE_DEVICES": ",".join(names[position] for position in layout.visible_gpus)}
    if layout.nodes > 1:
        environment["NCCL_HOSTID"] = f"node{node}"  # so that NCCL goes between the nodes as over a network
    if len(str(folder.scratch)) <= LONGEST_TEMPORARY_FOLDER:
        environment["TMPDIR"] = str(folder.scratch)  # which is removed however the run ends
    return environment
