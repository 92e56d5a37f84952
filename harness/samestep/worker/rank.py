"""One rank of a run. A real launcher starts it as `-m samestep.worker.rank FOLDER`; the fork server calls `run`."""

from __future__ import annotations

import argparse
import contextlib
import faulthandler
import os
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import NoReturn

from samestep.records import codec
from samestep.records.job import Job, RunFolder
from samestep.records.trace import Trace
from samestep.worker import devices, sources
from samestep.worker.failures import describe_failure
from samestep.worker.refusals import Misconfigured, Unsupported

_LINGER_SECONDS = 3


def run(folder: RunFolder, job: Job, *, configured: bool, forked: bool) -> NoReturn:
    """`configured`: `accelerate launch` has already turned the accelerate config into environment variables."""
    rank = int(os.environ.get("RANK", 0))
    _take_over_output(folder, rank)
    os.chdir(folder.scratch)
    opened = sources.watch_opened_files()
    if job.shares_gpu:
        os.environ.update(_posing_as_a_host(rank))
    homes = job.used_indices if job.ranks == 1 else [int(os.environ["LOCAL_RANK"])]
    trace = Trace(rank, [f"cuda:{index}" for index in homes])
    models: dict[str, object] = {}
    try:
        if not forked:
            devices.prepare(job.devices, job.machine_gpus)
        _train(folder, job, trace, models, configured)
        trace.finished = True
    except Unsupported as reason:
        trace.unsupported = str(reason)
    except Misconfigured as reason:
        trace.misconfigured = str(reason)
    except BaseException as error:
        trace.failure = describe_failure(error, trace, models)
        with contextlib.suppress(Exception):  # neither a full disk nor a half-built model may hide the failure
            traceback.print_exc()
            trace.modules = trace.modules or sys.modules["samestep.worker.recorder.audit"].module_devices(models)
    trace.sources = sources.outside_the_stack(opened, job, folder)
    sys.stdout.flush()
    sys.stderr.flush()
    codec.write(folder.trace(rank), trace)
    folder.done(rank).touch()
    if trace.finished:
        _wait_for_peers(folder, job.ranks)
    os._exit(0 if trace.finished else 1)  # an orderly exit can hang in a process group whose peers are gone


def _train(folder: RunFolder, job: Job, trace: Trace, models: dict[str, object], configured: bool) -> None:
    # These import the stack, which must come after the devices.
    from samestep.virtual.distributed import journal
    from samestep.worker import tasks
    from samestep.worker.compat import accelerate_api
    from samestep.worker.run import Run

    devices.require_gpus(len(job.visible_gpus))
    accelerate_api.require_support(job)
    journal.start(folder.journals)
    if not configured:
        os.environ.update(accelerate_api.launch_environment(folder.accelerate_config))
    tasks.perform(Run(job, folder, trace, models))


def _posing_as_a_host(rank: int) -> dict[str, str]:
    """NCCL refuses two ranks of one host on one GPU, but cannot tell that two hosts have the same."""
    return {"NCCL_HOSTID": f"rank{rank}", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "NCCL_IB_DISABLE": "1"}


def _take_over_output(folder: RunFolder, rank: int) -> None:
    log = os.open(folder.log(rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    os.dup2(log, 1)
    os.dup2(log, 2)
    stacks = os.open(folder.stack(rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR1, stacks)
    folder.pid(rank).write_text(f"{os.getpid()}\n")


def _wait_for_peers(folder: RunFolder, ranks: int) -> None:
    """Leaving closes this rank's connections, which a slower peer may still be reading."""
    deadline = time.monotonic() + _LINGER_SECONDS
    while time.monotonic() < deadline and not all(folder.done(peer).exists() for peer in range(ranks)):
        time.sleep(0.005)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--configured", action="store_true")
    arguments = parser.parse_args()
    run_folder = RunFolder(arguments.folder)
    run(run_folder, codec.read(Job, run_folder.job), configured=arguments.configured, forked=False)
