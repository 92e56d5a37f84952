"""The fork server: imports the stack once, then forks fresh ranks for each request on standard input.

A request is one JSON line with the run's `folder` and one set of `environments` per rank.
"""

from __future__ import annotations

import gc
import json
import os
import select
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any, NoReturn

from samestep import virtual
from samestep.records import codec
from samestep.records.job import Job, RunFolder
from samestep.records.layout import Layout
from samestep.worker import devices, loopback, rank
from samestep.worker.preload import preload_for, preload_stack
from samestep.worker.reporter import Reporter

_REAP_SECONDS = 0.01


def serve(device_kind: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print as they load
    gc.disable()  # until the stack is imported
    devices.prepare(Layout(device_kind))
    preload_stack(device_kind)
    with replies:
        replies.write("ready\n")

    running: dict[int, Reporter] = {}
    unread = b""
    while True:
        if select.select([0], [], [], _REAP_SECONDS if running else None)[0]:
            received = os.read(0, 1 << 16)
            if not received:
                return
            *requests, unread = (unread + received).split(b"\n")
            for request in requests:
                running.update(_fork_ranks(json.loads(request)))
        _reap(running)


def _fork_ranks(request: dict[str, Any]) -> dict[int, Reporter]:
    folder = RunFolder(Path(request["folder"]))
    job = codec.read(Job, folder.job)
    preload_for(job.training)
    started = {}
    sys.stdout.flush()
    with loopback.listen() as listener:
        port = str(listener.getsockname()[1])
        for index, environment in enumerate(request["environments"]):
            pid = os.fork()
            if pid == 0:
                if index == 0:
                    loopback.reserve(listener)
                else:
                    listener.close()
                _become_rank(
                    folder, job, {**environment, "MASTER_PORT": port} if "RANK" in environment else environment
                )
            started[pid] = Reporter(folder)
            started[pid].send("started", sys.executable, pid=pid, rank=index)  # in case it never says so itself
    return started


def _become_rank(folder: RunFolder, job: Job, environment: dict[str, str]) -> NoReturn:
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.environ.update(environment)
        tempfile.tempdir = None
        if job.layout.devices == "virtual":
            virtual.set_device_count(job.layout.gpus_per_node)
        rank.run(folder, job, configured=False, forked=True)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _reap(running: dict[int, Reporter]) -> None:
    for pid in list(running):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            running.pop(pid).send("reaped", pid=pid, status=os.waitstatus_to_exitcode(status))


if __name__ == "__main__":
    serve(sys.argv[1])
    os._exit(0)
