"""Runs each `check_` function of a file in fresh processes with virtual GPUs: `runner.py FILE RESULTS`.

Stacks have no pytest. A function that takes `rank` runs as two ranks of an NCCL group, each on its own GPU.
"""

import contextlib
import gc
import json
import os
import runpy
import signal
import sys
import tempfile
import traceback
from pathlib import Path

from samestep import virtual

GPUS = 4
RANKS = 2
SECONDS = 90


@contextlib.contextmanager
def raises(kind, text):
    """Yields a list, which afterwards holds the exception."""
    caught = []
    try:
        yield caught
    except kind as error:
        assert text in str(error), error
        caught.append(error)
    assert caught, f"no {kind.__name__} was raised"


def run_in_child(check, rank, folder):
    try:
        signal.alarm(SECONDS)
        os.chdir(folder)
        virtual.set_device_count(GPUS)
        if rank is None:
            check()
        else:
            torch = sys.modules["torch"]
            torch.cuda.set_device(rank)
            torch.distributed.init_process_group("nccl", f"file://{folder}/store", rank=rank, world_size=RANKS)
            check(rank)
            torch.distributed.barrier(device_ids=[rank])
    except BaseException:
        Path(folder, f"error-{rank}").write_text(traceback.format_exc())
    os._exit(0)


def run(check):
    """What went wrong, or nothing."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = range(RANKS) if check.__code__.co_argcount else [None]
        children = [os.fork() or run_in_child(check, rank, folder) for rank in ranks]
        deaths = [f"wait status {status}" for child in children if (status := os.waitpid(child, 0)[1])]
        return "\n".join([*(file.read_text() for file in sorted(Path(folder).glob("error-*"))), *deaths])


if __name__ == "__main__":
    virtual.install(GPUS)
    checks = {name: check for name, check in runpy.run_path(sys.argv[1]).items() if name.startswith("check_")}
    gc.freeze()
    Path(sys.argv[2]).write_text(json.dumps({name: run(check) for name, check in checks.items()}))
