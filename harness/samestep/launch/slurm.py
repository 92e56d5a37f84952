"""Commands as one Slurm job array, through submitit."""

from __future__ import annotations

import importlib.util
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from samestep.errors import CannotRun

if TYPE_CHECKING:
    import submitit

_POLL_SECONDS = 0.2
#: The queue is asked less and less often, because a cluster's controller is shared.
_LONGEST_QUEUE_PAUSE = 30.0
#: On a network file system, a job's last files may show only after it has left the queue.
_FILE_DELAY_SECONDS = 2.0


@dataclass(frozen=True)
class FinishedJob:
    """One Slurm job of an array, after it has ended."""

    #: The position of the job's command among those submitted.
    index: int
    job_id: str
    #: The command's exit status. None if the job died first.
    status: int | None
    log: Path


def require_slurm() -> None:
    if importlib.util.find_spec("submitit") is None:
        raise CannotRun("submitting needs submitit: install samestep with its `slurm` extra")
    if missing := [program for program in ("sbatch", "srun", "squeue", "scancel") if not shutil.which(program)]:
        raise CannotRun(f"submitting needs Slurm's commands, and PATH lacks {', '.join(missing)}")


class JobArray:
    """Leaving the context cancels the jobs that have not ended."""

    def __init__(self, folder: Path, minutes: int, sbatch_options: Mapping[str, str | bool]) -> None:
        import submitit

        self._executor = submitit.SlurmExecutor(folder)
        self._executor.update_parameters(
            job_name="samestep",
            time=minutes,
            ntasks_per_node=1,
            stderr_to_stdout=True,
            # Since 22.05, srun does not inherit this from sbatch.
            srun_args=[f"--{name}={value}" for name, value in sbatch_options.items() if name == "cpus-per-task"],
            additional_parameters=dict(sbatch_options),
        )
        self._waiting: dict[int, submitit.Job[int]] = {}
        self._id = ""

    def __enter__(self) -> JobArray:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._waiting:
            subprocess.run(["scancel", self._id], capture_output=True, check=False)

    def submit(self, commands: Sequence[Sequence[str]]) -> str:
        """The commands run in the current folder. Returns Slurm's id of the array."""
        from submitit.core.utils import FailedJobError, FailedSubmissionError

        # Jobs whose ids are not known yet could not be cancelled, so an interruption waits for them.
        held: list[int] = []
        stops = (signal.SIGINT, signal.SIGTERM)
        handlers = [signal.signal(number, lambda number, _: held.append(number)) for number in stops]
        try:
            self._waiting = dict(enumerate(self._executor.map_array(_run, commands, [Path.cwd()] * len(commands))))
            self._id = self._waiting[0].job_id.partition("_")[0]
        except (FailedJobError, FailedSubmissionError, OSError) as error:
            raise CannotRun(f"cannot submit: {error}") from None
        finally:
            for number, handler in zip(stops, handlers, strict=True):
                signal.signal(number, handler)
        if held:
            raise KeyboardInterrupt
        return self._id

    def finished_jobs(self, notify: Callable[[str], None]) -> Iterator[FinishedJob]:
        """Asks squeue, because submitit's own wait asks sacct, and never ends on a cluster without accounting."""
        started = next_look = time.monotonic()
        gone_since: dict[int, float] = {}
        while self._waiting:
            time.sleep(_POLL_SECONDS)
            now = time.monotonic()
            if now >= next_look:
                next_look = now + min(max((now - started) / 4, 1), _LONGEST_QUEUE_PAUSE)
                if (queued := self._queued(notify)) is not None:
                    gone = (index for index, job in self._waiting.items() if job.job_id not in queued)
                    gone_since = {index: gone_since.get(index, now) for index in gone}
            for index, job in list(self._waiting.items()):
                has_result = job.paths.result_pickle.exists()
                if has_result or now - gone_since.get(index, now) > _FILE_DELAY_SECONDS:
                    del self._waiting[index]
                    status = job.result() if has_result and job.exception() is None else None
                    yield FinishedJob(index, job.job_id, status, job.paths.stdout)

    def _queued(self, notify: Callable[[str], None]) -> set[str] | None:
        """None if Slurm does not answer, which says nothing of the jobs."""
        command = ["squeue", "--noheader", "--array", "--format=%i", f"--jobs={self._id}"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode and "Invalid job id" not in done.stderr:  # its word for a job that it has forgotten
            notify(f"squeue failed, and will be asked again: {done.stderr.strip()}")
            return None
        return set(done.stdout.split())


def _run(command: Sequence[str], folder: Path) -> int:
    """Runs on the node."""
    # submitit asks for this signal 90 s before the time limit, to checkpoint. Here it would only end the run early.
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    return subprocess.call(command, cwd=folder, stdin=subprocess.DEVNULL)
