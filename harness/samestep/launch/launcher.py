"""What every launcher offers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from samestep.records.job import Job, RunFolder
from samestep.stacks.stack import Stack

#: How long a launcher may take to start its first rank.
START_SECONDS = 600
#: A Unix socket's path holds about 100 bytes, and data loader workers put theirs under the temporary folder.
_LONGEST_TEMPORARY_FOLDER = 70


class Launch(Protocol):
    """Ranks that were started."""

    #: When the process that imports their code was started, in seconds since the epoch.
    born: float

    def why_over(self) -> str | None:
        """None as long as whatever started the ranks is still there."""

    def stop(self) -> None:
        """Release what belongs to this launch alone."""


class Launcher(Protocol):
    def start(self, stack: Stack, job: Job, folder: RunFolder, gpus: Sequence[str]) -> Launch:
        """`gpus` are those that the job may use, as CUDA_VISIBLE_DEVICES takes them, node after node."""

    def close(self) -> None: ...


def run_environment(job: Job, folder: RunFolder, gpus: Sequence[str], node: int = 0) -> dict[str, str]:
    names = gpus if job.shares_gpu else gpus[node * job.machine_gpus :]
    environment = {"CUDA_VISIBLE_DEVICES": ",".join(names[position] for position in job.visible_gpus)}
    if job.nodes > 1:
        environment["NCCL_HOSTID"] = f"node{node}"  # so that NCCL goes between the nodes as over a network
    if len(str(folder.scratch)) <= _LONGEST_TEMPORARY_FOLDER:
        environment["TMPDIR"] = str(folder.scratch)  # which is removed however the run ends
    return environment
