"""Ranks that die or hang. None of them trains, so they are quick."""

import ctypes
import os
import pathlib
import signal
import subprocess
import sys
import time

import torch
import torch.distributed as dist


def joined(run):
    dist.init_process_group("nccl")
    torch.cuda.set_device(run.rank)
    dist.barrier()
    return run.rank == 1


def wait_for_peer():
    dist.all_reduce(torch.ones(1, device="cuda"))


def raises(run):
    if joined(run):
        print("last words of rank 1")
        raise KeyError("the real cause")
    wait_for_peer()


def killed(run):
    if joined(run):
        os.kill(os.getpid(), signal.SIGKILL)
    wait_for_peer()


def segfaults(run):
    if joined(run):
        ctypes.string_at(0)
    wait_for_peer()


def hangs(run):
    if joined(run):
        time.sleep(600)
    wait_for_peer()


def floods(run):
    while True:
        print("x" * 10_000)


def kills_its_server(run):
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(600)


def gathers_unequal_shapes(run):
    joined(run)
    mine = torch.ones(2 + run.rank, device="cuda")
    dist.all_gather([torch.empty_like(mine) for _ in range(2)], mine)


def leaves_early(run):
    if joined(run):
        sys.exit()
    wait_for_peer()


def finds_the_disk_full(run):
    if joined(run):
        pathlib.Path("/dev/full").write_text("a checkpoint")
    wait_for_peer()


def ends_at_once(run):
    raise KeyError("done")


def announces_and_hangs(run):
    """Leaves the ids of itself and of a child in a session of its own, for a test to follow."""
    joined(run)
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
    pathlib.Path(os.environ["ANNOUNCE_IN"], f"{run.rank}.pids").write_text(f"{os.getpid()} {child.pid}\n")
    time.sleep(600)
