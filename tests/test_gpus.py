"""The code for real GPUs, as far as it goes without one: nvidia-smi is a script, and virtual devices pose as real."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from samestep.checks.comparison import compare_verdicts
from samestep.engine.options import Options
from samestep.engine.session import Session
from samestep.launch import capacity
from samestep.launch.gpus import real_gpus
from samestep.launch.leases import lease_gpus
from samestep.records.finding import Finding
from samestep.scenario.load import make_case
from samestep.stacks.provider import StackChoice
from samestep.stacks.stack import Stack

POSING = """
import os, sys
if sys.orig_argv[-2:] == ["samestep.worker.server", "cuda"]:
    from samestep import virtual
    virtual.install(int(os.environ["POSING_GPUS"]))
    os.register_at_fork(after_in_child=lambda: virtual.set_device_count(int(os.environ["POSING_GPUS"])))
"""
HOLD = (
    "import threading; from samestep.launch.leases import lease_gpus\n"
    "with lease_gpus(2, threading.Event()) as gpus: print(*gpus, flush=True); input()"
)


@pytest.fixture
def install_gpus(tmp_path, monkeypatch):
    def install(count):
        listing = "".join(f"GPU {index}: Test (UUID: GPU-{tmp_path.name}-{index})\n" for index in range(count))
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{listing}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        (tmp_path / "sitecustomize.py").write_text(POSING)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        monkeypatch.setenv("POSING_GPUS", str(count))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return install


@pytest.fixture
def session_on(default_stack, install_gpus, monkeypatch):
    def make(count, devices, has_cuda_torch=True):
        install_gpus(count)
        monkeypatch.setattr(Stack, "has_cuda_torch", has_cuda_torch)
        return Session(Options(StackChoice(python=default_stack.python), devices, use_stored=False))

    return make


@pytest.mark.parametrize(
    ("visible", "expected"),
    [(None, "0 1 2 3"), ("3, 1", "3 1"), ("", ""), ("-1", ""), ("2,7,1", "2"), ("1,1", "1"), ("GPU-nosuch", "")],
)
def test_visible_devices_are_read_as_cuda_reads_them(install_gpus, monkeypatch, visible, expected):
    install_gpus(4)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert real_gpus() == expected.split()


def test_leases_never_overlap_and_end_with_their_holder(install_gpus, tmp_path, monkeypatch):
    install_gpus(3)
    holder = subprocess.Popen([sys.executable, "-c", HOLD], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    stopping = threading.Event()

    def take(count):
        with lease_gpus(count, stopping) as gpus:
            return gpus

    with ThreadPoolExecutor() as pool, holder:
        try:
            assert holder.stdout.readline() == "0 1\n"
            by_uuid = f"GPU-{tmp_path.name}-1"
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"{by_uuid},2")
            assert take(1) == ["2"]
            both = pool.submit(take, 2)
            assert not wait([both], timeout=0.5).done
            holder.kill()
            assert both.result(10) == [by_uuid, "2"]
        finally:
            stopping.set()
            holder.kill()


@pytest.mark.parametrize(
    ("count", "settings", "devices", "note"),
    [
        (2, {"parallelism": "fsdp2"}, "cuda", ""),
        (4, {"parallelism": "ddp", "nodes": 2}, "cuda", "torchrun agents"),
        (1, {"parallelism": "single"}, "cuda", ""),
        (1, {"parallelism": "zero3"}, "cuda", "shared one GPU"),
        (2, {"parallelism": "ddp", "gpus": 4}, "cuda", "shared one GPU"),
        (1, {"parallelism": "device_map"}, "virtual", "needs 2 distinct GPU(s)"),
        (1, {"first_gpu": 1}, "virtual", "needs 2 distinct GPU(s)"),
        (0, {"parallelism": "ddp"}, "virtual", ""),
    ],
)
def test_auto_takes_real_gpus_where_it_can_and_says_where_not(session_on, tmp_path, count, settings, devices, note):
    session = session_on(count, "auto")
    target = session.target(make_case(settings, tmp_path), session.options.stack)
    assert (target.devices, len(target.notes)) == (devices, int(bool(note)))
    assert note in " ".join(target.notes)


@pytest.mark.parametrize(
    ("count", "devices", "has_cuda_torch", "words"),
    [
        (0, "cuda", True, "offers 0"),
        (0, "both", True, "offers 0"),
        (1, "cuda", True, "needs 2 distinct"),
        (2, "cuda", False, "built without CUDA"),
    ],
)
def test_cuda_never_falls_back(session_on, tmp_path, count, devices, has_cuda_torch, words):
    result = session_on(count, devices, has_cuda_torch).run_case(make_case({"parallelism": "device_map"}, tmp_path))
    assert result.status == "error"
    assert words in result.reason


def test_a_gpu_that_torch_cannot_reach_is_not_green(session_on, tmp_path):
    with session_on(1, "cuda") as session:
        (tmp_path / "sitecustomize.py").unlink()
        result = session.run_case(make_case({"trainer": "causal_lm", "steps": 1}, tmp_path))
    assert result.status == "error"
    assert "torch finds no GPU" in result.reason


@pytest.mark.parametrize(
    ("trainer", "parallelism"),
    [
        ("causal_lm", "ddp"),
        *(pytest.param("dpo", mode, marks=pytest.mark.long) for mode in ("fsdp1", "fsdp2", "zero3")),
    ],
)
def test_ranks_share_one_gpu_and_agree_with_virtual_devices(session_on, tmp_path, trainer, parallelism):
    case = make_case({"trainer": trainer, "parallelism": parallelism, "checks": ["placement", "engagement"]}, tmp_path)
    with session_on(1, "both") as session:
        result = session.run_case(case)
    assert (result.status, result.devices) == ("passed", "cuda"), (result.reason, result.findings)
    assert [set(rank["policy"].values()) for rank in result.modules] == [{"cuda:0"}] * 2
    assert result.comparison.largest_gaps == {"loss": 0, "gradient norm": 0, "update": 0}


@pytest.mark.long
def test_ranks_run_on_the_gpus_that_were_leased(session_on, tmp_path, monkeypatch):
    (tmp_path / "driver.py").write_text(
        "import os\ndef go(run):\n    raise KeyError(os.environ['CUDA_VISIBLE_DEVICES'])\n"
    )
    with session_on(4, "cuda") as session:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1,2")
        with lease_gpus(1, threading.Event()):
            result = session.run_case(make_case({"trainer": "driver.py:go", "parallelism": "ddp"}, tmp_path))
    assert result.findings[0].message == "KeyError: '1,2'"


def test_verdicts_that_differ_between_the_kinds_are_a_finding():
    misplaced = Finding("placement", "mul got tensors on cuda:0 and cpu", kind="mul")
    assert compare_verdicts([Finding("placement", "RuntimeError", kind="RuntimeError")], [misplaced]) == []
    (finding,) = compare_verdicts([], [misplaced])
    assert "passes on real GPUs and fails placement on virtual ones" in finding.message


@pytest.mark.parametrize(
    ("cores", "gigabytes", "gpus", "expected"),
    [(64, 512, 0, 8), (4, 512, 0, 4), (64, 7, 0, 2), (64, 512, 4, 2), (1, 1, 1, 1)],
)
def test_cases_at_once_follow_the_scarcest_resource(install_gpus, monkeypatch, cores, gigabytes, gpus, expected):
    install_gpus(gpus)
    monkeypatch.setattr(capacity, "cores", lambda: cores)
    monkeypatch.setattr(capacity, "memory_bytes", lambda: gigabytes << 30)
    assert capacity.cases_at_once("auto") == expected


def test_a_broken_driver_is_named(session_on, tmp_path):
    session = session_on(1, "cuda")
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho Driver/library version mismatch; exit 18\n")
    assert "version mismatch" in session.run_case(make_case({}, tmp_path)).reason
