"""The code for real GPUs, as far as it goes without one: nvidia-smi is a script, and virtual devices pose as real."""

import dataclasses
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from samestep.checks.compare.stacks import compare_verdicts
from samestep.engine.diagnosis import Diagnosis
from samestep.engine.options import Options
from samestep.engine.session import Session
from samestep.launch import capacity, gpus
from samestep.launch.environment import worker_environment
from samestep.launch.gpus import real_gpus
from samestep.launch.leases import lease_gpus
from samestep.records.finding import Finding
from samestep.scenario.load import make_case
from samestep.stacks.provider import StackChoice
from samestep.stacks.stack import Stack

HOLD = (
    "import threading; from samestep.launch.leases import lease_gpus\n"
    "with lease_gpus(2, threading.Event()) as gpus: print(*gpus, flush=True); input()"
)


@pytest.fixture
def session_on(default_stack, install_gpus, monkeypatch):
    def make(count, devices, has_cuda_torch=True, reachable=True):
        make.nvidia_smi = install_gpus(count, reachable=reachable)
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


def test_leases_never_overlap_and_end_with_their_holder(install_gpus, monkeypatch):
    driver = install_gpus(3).parent.name
    holder = subprocess.Popen([sys.executable, "-c", HOLD], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    stopping = threading.Event()

    def take(count):
        with lease_gpus(count, stopping) as gpus:
            return gpus

    with ThreadPoolExecutor() as pool, holder:
        try:
            assert holder.stdout.readline() == "0 1\n"
            by_uuid = f"GPU-{driver}-1"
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
def test_auto_takes_real_gpus_where_it_can_and_says_where_not(
    session_on, tmp_path, monkeypatch, count, settings, devices, note
):
    monkeypatch.setattr(gpus, "_try_gpus", lambda stack: None)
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


def test_a_gpu_that_torch_cannot_reach_is_never_said_to_have_been_used(session_on, tmp_path):
    session, case = session_on(1, "cuda", reachable=False), make_case({"trainer": "causal_lm"}, tmp_path)
    result = session.run_case(case)
    assert (result.status, result.devices, "cannot use the GPU (" in result.reason) == ("error", None, True)
    auto = dataclasses.replace(session.options, devices="auto")
    target = Session(auto).target(case, auto.stack)
    assert (target.devices, "cannot use the GPU (" in target.notes[0]) == ("virtual", True)
    diagnosis = Diagnosis(auto)
    assert not next(ability for ability in diagnosis.commands() if ability.name == "--devices cuda").can_run
    assert next(ability.detail for ability in diagnosis.cases if ability.name == "ddp").startswith("on virtual")


@pytest.mark.long
@pytest.mark.parametrize(
    ("reachable", "device", "last_line"),
    [
        (True, "cuda", "on 1 real GPU"),
        (True, "cpu", "none of its processes used a GPU"),
        (False, "cuda", "1 virtual GPU"),
    ],
)
def test_exec_says_where_the_command_really_ran(cli, default_stack, install_gpus, reachable, device, last_line):
    install_gpus(1, reachable=reachable)
    program = f"import torch; torch.ones(1, device={device!r})"
    done = cli("exec", "--gpus=1", "--python", default_stack.python, "--", "python", "-c", program)
    assert (done.status, last_line in done.err.splitlines()[-1]) == (0, True), done.err
    assert ("placement" in done.report["checked"]) == (device == "cuda")


def test_tf32_is_off_on_real_gpus(default_stack, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    environment = worker_environment(default_stack, "cuda")
    assert (environment["NVIDIA_TF32_OVERRIDE"], environment["TRITON_F32_DEFAULT"]) == ("0", "ieee")


@pytest.mark.parametrize(
    ("visible", "expected"),
    [(None, "MIG-a0"), ("0,1", "MIG-a0"), ("1", "1"), ("1,GPU-a", "MIG-a0"), ("MIG-a1,MIG-a0", "MIG-a1")],
)
def test_a_gpu_that_mig_splits_counts_as_one_instance(install_gpus, monkeypatch, visible, expected):
    instances = "".join(f"  MIG 3g.20gb     Device  {index}: (UUID: MIG-a{index})\n" for index in range(2))
    install_gpus(2, listing=f"GPU 0: A100 (UUID: GPU-a)\n{instances}GPU 1: A100 (UUID: GPU-b)\n")
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert real_gpus() == [expected]


@pytest.mark.parametrize(
    ("trainer", "parallelism"),
    [
        ("causal_lm", "ddp"),
        *(pytest.param("dpo", mode, marks=pytest.mark.long) for mode in ("fsdp1", "fsdp2", "zero3")),
    ],
)
@pytest.mark.long
def test_ranks_share_one_gpu_and_agree_with_virtual_devices(session_on, tmp_path, trainer, parallelism):
    case = make_case({"trainer": trainer, "parallelism": parallelism, "checks": ["placement", "engagement"]}, tmp_path)
    with session_on(1, "both") as session:
        result = session.run_case(case)
    assert (result.status, result.devices) == ("passed", "cuda"), (result.reason, result.findings)
    assert [set(rank["policy"].values()) for rank in result.modules] == [{"cuda:0"}] * 2
    assert "TF32 is off, so that fp32 keeps its precision." in result.changed
    assert [result.comparison.largest_gaps[name] for name in ("loss", "gradient norm", "update")] == [0, 0, 0]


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


@pytest.mark.parametrize(
    ("gpus", "own", "seen"), [(2, {}, "3,1"), (2, {"CUDA_VISIBLE_DEVICES": "1"}, "1"), (4, {}, "0,1,2,3")]
)
def test_a_command_counts_its_devices_among_those_of_its_job(session_on, tmp_path, monkeypatch, gpus, own, seen):
    with session_on(4, "auto") as session:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1,2")
        command = ["sh", "-c", "echo sees $CUDA_VISIBLE_DEVICES."]
        result = session.run_case(make_case({"command": command, "gpus": gpus, "env": own}, tmp_path))
    assert f"sees {seen}." in (result.logs / "launcher.log").read_text()


def test_packages_that_a_laptop_makes_up_are_there_on_real_gpus_too(default_stack):
    script = "from samestep.virtual.stand_ins import libraries; libraries.prepare_real_gpus()\n"
    script += "import flash_attn.bert_padding, liger_kernel.transformers"
    done = subprocess.run([default_stack.python, "-c", script], env=worker_environment(default_stack, "cuda"))
    assert done.returncode == 0


def test_verdicts_that_differ_between_the_kinds_are_a_finding():
    misplaced = Finding("placement", "mul got tensors on cuda:0 and cpu", kind="mul")
    assert compare_verdicts([Finding("placement", "RuntimeError", kind="mul")], [misplaced]) == []
    assert len(compare_verdicts([Finding("placement", "RuntimeError", kind="div")], [misplaced])) == 1
    (finding,) = compare_verdicts([], [misplaced])
    assert "passes on real GPUs and fails placement:mul on virtual ones" in finding.message


@pytest.mark.parametrize(
    ("cores", "gigabytes", "count", "expected"),
    [(64, 512, 0, 8), (4, 512, 0, 4), (64, 7, 0, 2), (64, 512, 4, 2), (1, 1, 1, 1)],
)
def test_cases_at_once_follow_the_scarcest_resource(install_gpus, monkeypatch, cores, gigabytes, count, expected):
    install_gpus(count)
    monkeypatch.setattr(capacity, "cores", lambda: cores)
    monkeypatch.setattr(capacity, "memory_bytes", lambda: gigabytes << 30)
    assert capacity.cases_at_once("auto") == expected


def test_a_broken_driver_is_named(session_on, tmp_path):
    session = session_on(1, "cuda")
    session_on.nvidia_smi.write_text("#!/bin/sh\necho Driver/library version mismatch; exit 18\n")
    assert "version mismatch" in session.run_case(make_case({}, tmp_path)).reason
