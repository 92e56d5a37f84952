"""An ordinary test suite, which knows nothing of samestep. The comments mark the lines that findings must name.

Most ranks are forks, which spares each an import of torch. CUDA allows that only until this process has used it, so the
tests that use it here come last.
"""

import os
import socket
import subprocess
import sys
import unittest

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def misplace(*unused):
    weight = torch.ones(3, device="cuda:1")  # weight
    mask = torch.arange(3)  # mask
    return weight * mask


def catch(*unused):
    with pytest.raises(RuntimeError, match="same device"):
        misplace()


def train(rank, store, fault):
    torch.cuda.set_device(rank)
    if not dist.is_initialized():
        dist.init_process_group("nccl", store, rank=rank, world_size=2)
    values = torch.ones(4, device="cuda")
    dist.all_reduce(values)  # together
    assert values.tolist() == [2] * 4
    if rank == 0 or fault == "none":
        dist.all_reduce(values)  # first
    elif fault == "shape":
        dist.all_reduce(values[:2])  # shape
    elif fault == "kind":
        dist.barrier()  # kind
    elif fault == "dtype":
        dist.all_reduce(values.int())  # dtype
    elif fault == "placement":
        misplace()
    elif fault == "error":
        raise ValueError("meant to be raised")


def run_ranks(folder, fault, method="fork"):
    mp.start_processes(train, (f"file://{folder}/store", fault), nprocs=2, start_method=method)


@pytest.fixture(scope="module")
def in_pool(tmp_path_factory):
    store = f"file://{tmp_path_factory.mktemp('pool')}/store"
    with mp.get_context("fork").Pool(2) as pool:
        yield lambda fault: pool.starmap(train_as_worker, [(store, fault)] * 2, chunksize=1)


def train_as_worker(store, fault):
    train(mp.current_process()._identity[0] % 2, store, fault)


def test_healthy_ranks(tmp_path):
    run_ranks(tmp_path, "none")


@pytest.mark.parametrize("fault", ["shape", "kind", "dtype", "early"])
def test_mismatch(tmp_path, fault):
    run_ranks(tmp_path, fault)


@pytest.mark.xfail(strict=True)
def test_known_mismatch(tmp_path):
    run_ranks(tmp_path, "dtype")


def test_expected_error_in_a_rank(tmp_path):
    with pytest.raises(mp.ProcessRaisedException):
        run_ranks(tmp_path, "error")


def test_pool_outlives_a_test(in_pool):
    in_pool("none")


def test_mismatch_in_a_pool(in_pool):
    in_pool("kind")


def test_misplaced_in_a_rank(tmp_path):
    run_ranks(tmp_path, "placement")


def test_misplaced_in_a_loader_worker():
    list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=misplace, multiprocessing_context="fork"))


def test_fails_after_a_caught_error():
    mp.start_processes(catch, start_method="fork")
    pytest.fail("for a reason of its own")


class TestRanks(unittest.TestCase):
    @pytest.fixture(autouse=True)
    def keep_folder(self, tmp_path):
        self.folder = tmp_path

    def test_mismatch_under_unittest(self):
        run_ranks(self.folder, "kind")


def test_ranks_afterwards(tmp_path):
    run_ranks(tmp_path, "none")


@pytest.mark.parametrize("fault", ["kind", "none"])
def test_slow_spawn(tmp_path, fault):
    run_ranks(tmp_path, fault, "spawn")


@pytest.mark.parametrize("fault", ["kind", "none"])
def test_slow_torchrun(fault):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    launcher = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    subprocess.run([sys.executable, "-m", *launcher, __file__, fault], check=True)


def test_devices(request):
    assert (torch.cuda.device_count(), torch.cuda.mem_get_info(1)[1]) == (2, 1 << 30)
    assert request.config.getoption("own_option") and os.environ["MASTER_PORT"] == "1234"
    assert "PYTEST_PLUGINS" not in os.environ


def test_caught_error():
    catch()


def test_misplaced_here():
    misplace()


class TestHere(unittest.TestCase):
    def test_misplaced_under_unittest(self):
        misplace()


if __name__ == "__main__":
    train(int(os.environ["RANK"]), "env://", sys.argv[1])
