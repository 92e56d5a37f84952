"""What every launcher offers."""

from __future__ import annotations

from typing import Protocol

from samestep.launch.gpus import real_gpus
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
    def start(self, stack: Stack, job: Job, folder: RunFolder) -> Launch: ...

    def close(self) -> None: ...


def run_environment(job: Job, folder: RunFolder) -> dict[str, str]:
    names = real_gpus() if job.devices == "cuda" else [str(index) for index in range(job.machine_gpus)]
    environment = {"CUDA_VISIBLE_DEVICES": ",".join(names[position] for position in job.visible_gpus)}
    if len(str(folder.scratch)) <= _LONGEST_TEMPORARY_FOLDER:
        environment["TMPDIR"] = str(folder.scratch)  # which is removed however the run ends
    return environment
