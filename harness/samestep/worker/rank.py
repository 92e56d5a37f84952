"""One rank of a trainer's run.

A real launcher starts it as `-m samestep.worker.rank FOLDER`, and the fork server calls `run`.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import os
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from samestep.records import codec
from samestep.records.job import Job, RunFolder
from samestep.records.trace import Trace
from samestep.worker import devices, sources
from samestep.worker.failures import as_own_fault, describe_failure
from samestep.worker.reporter import Reporter


def run(folder: RunFolder, job: Job, *, configured: bool, forked: bool) -> NoReturn:
    """Run the job's task. It is `configured` if `accelerate launch` has turned its config into variables already."""
    rank, layout = int(os.environ.get("RANK", 0)), job.layout
    log = os.open(folder.log(rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    os.dup2(log, 1)
    os.dup2(log, 2)
    reporter = Reporter(folder)
    reporter.start(rank)
    reporter.report_changes()
    os.chdir(folder.scratch)
    opened = sources.watch_opened_files()
    if layout.shares_gpu:
        os.environ.update(_posing_as_a_host(rank))
    homes = layout.used_indices if layout.world_size == 1 else [int(os.environ["LOCAL_RANK"])]
    trace = Trace(rank, [f"cuda:{index}" for index in homes])
    models: dict[str, object] = {}
    error = None
    try:
        if not forked:
            devices.prepare(layout)
        _train(folder, job, trace, models, configured)
    except BaseException as caught:
        error = caught
    with contextlib.suppress(Exception):  # neither a full disk nor a half-built model may hide the failure
        if error:
            traceback.print_exception(error)
        if error and models and not trace.modules:
            from samestep.worker.recorder.audit import module_devices

            trace.modules = module_devices(models)
        sys.stdout.flush()
        sys.stderr.flush()
    try:
        trace.sources = sources.outside_the_stack(opened, job, folder)
        codec.write(folder.trace(rank), trace)
    except OSError as caught:
        error = error or caught
    if error is None:
        reporter.finished(rank, layout.world_size)
        reporter.wait_to_be_stopped()
    if isinstance(error, SystemExit) and not error.code:
        reporter.send("exiting", "left without an error")
    else:
        step, error = len(trace.steps) + 1 if trace.started else None, as_own_fault(error) or error
        reporter.failed(error, dataclasses.replace(describe_failure(error, models), rank=rank, step=step))
    os._exit(1)  # an orderly exit can hang in a process group whose peers are gone


def _train(folder: RunFolder, job: Job, trace: Trace, models: dict[str, object], configured: bool) -> None:
    # These import the stack, which must come after the devices.
    from samestep.virtual.distributed import journal
    from samestep.worker import tasks, trainers
    from samestep.worker.compat import accelerate_api
    from samestep.worker.recorder.meter import meter
    from samestep.worker.run import Run

    devices.require_gpus(len(job.layout.visible_gpus))
    accelerate_api.require_support(job.layout.mode, job.layout.mesh)
    journal.start(folder.journals)
    meter.start(trace.usage, is_measuring=job.is_measuring)
    if not configured:
        os.environ.update(accelerate_api.launch_environment(folder.accelerate_config))
    tasks.perform(Run(job, folder, trace, models, trainers.built_in))


def _posing_as_a_host(rank: int) -> dict[str, str]:
    """NCCL refuses two ranks of one host on one GPU, but cannot tell that two hosts have the same."""
    return {"NCCL_HOSTID": f"rank{rank}", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "NCCL_IB_DISABLE": "1"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--configured", action="store_true")
    arguments = parser.parse_args()
    run_folder = RunFolder(arguments.folder)
    run(run_folder, codec.read(Job, run_folder.job), configured=arguments.configured, forked=False)
