"""One rank of a script's run: it gets its devices and its observer, and then runs `samestep.recipes`.

A real launcher starts it as `-m samestep.worker.rank FOLDER`, and the fork server calls `run`.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import os
import runpy
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from samestep.records import codec
from samestep.records.job import Job, RunFolder
from samestep.worker import devices, refusals, sources
from samestep.worker.failures import as_own_fault, describe_failure
from samestep.worker.reporter import Reporter

if TYPE_CHECKING:
    from samestep.worker.observer import Observer


def run(folder: RunFolder, job: Job, *, configured: bool, forked: bool) -> NoReturn:
    """Run the script. It is `configured` if `accelerate launch` has turned its config into variables already."""
    rank, layout = int(os.environ.get("RANK", 0)), job.layout
    log = os.open(folder.log(rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    os.dup2(log, 1)
    os.dup2(log, 2)
    reporter = Reporter(folder)
    reporter.start(rank)
    reporter.report_changes()
    refusals.listeners.append(reporter.failed)
    os.chdir(folder.scratch)
    opened = sources.watch_opened_files()
    if layout.shares_gpu:
        os.environ.update(_posing_as_a_host(rank))

    observer = None
    try:
        if not forked:
            devices.prepare(layout)
        observer = _observe(job, reporter)
        observer.find_sources = functools.partial(sources.outside_the_stack, opened, job.training, folder)
        sys.argv = ["", str(folder.path), *(["--configured"] if configured else [])]
        runpy.run_module("samestep.recipes", run_name="__main__")
        observer.before_exit(is_clean=True)
        observer.write_recording()
    except BaseException as error:
        _fail(error, rank, reporter, observer)
    reporter.finished(rank, layout.world_size, status=0)
    reporter.wait_to_be_stopped()


def _observe(job: Job, reporter: Reporter) -> Observer:
    # These import torch, which must come after the devices.
    from samestep.virtual.distributed import journal
    from samestep.worker.fit.observer import observer_for

    devices.require_gpus(len(job.layout.visible_gpus))
    journal.start(reporter.folder.journals)
    observer = observer_for(job, reporter, is_launched=False)
    observer.make_probe()
    return observer


def _fail(error: BaseException, rank: int, reporter: Reporter, observer: Observer | None) -> NoReturn:
    with contextlib.suppress(Exception):  # neither a full disk nor a half-built model may hide the failure
        traceback.print_exception(error)
        sys.stdout.flush()
        sys.stderr.flush()
        if observer:
            observer.write_recording()
    if isinstance(error, SystemExit) and not error.code:
        reporter.send("exiting", "left without an error")
    else:
        error = as_own_fault(error) or error
        finding = describe_failure(error, is_about_the_stack=True)
        reporter.failed(error, dataclasses.replace(finding, rank=rank))
    os._exit(1)  # an orderly exit can hang in a process group whose peers are gone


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
