"""`samestep exec`, on small programs."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from samestep.launch.environment import stack_environment
from samestep.launch.journals import JournalWatch

MISPLACED = """\
import torch
weight = torch.ones(3, device="cuda:1")
mask = torch.arange(3)
weight * mask
torch.cat([weight, weight.cpu()])
print("reached the end")
"""

# Ranks are forks, which spares each an import of torch.
RANKS = """\
import os, sys, time, torch, torch.distributed as dist, torch.multiprocessing as mp
def main(rank):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", "file://" + os.path.abspath("store"), rank=rank, world_size=2)
    x = torch.ones(3, device="cuda")
    dist.all_reduce(x)
    if rank == 0:
        {}
    else:
        {}
ranks = [mp.get_context("fork").Process(target=main, args=(rank,)) for rank in range(2)]
for rank in ranks: rank.start()
open("pids", "w").write(" ".join(str(rank.pid) for rank in ranks))
for rank in ranks: rank.join()
"""


@pytest.fixture
def run_script(run_exec):
    return lambda text, **settings: run_exec("python", "train.py", files={"train.py": text}, **settings)


@pytest.fixture
def run_ranks(run_script):
    def run(first, second, timeout=120):
        done = run_script(RANKS.format(first, second), options=["--timeout", timeout])
        assert not any(map(psutil.pid_exists, map(int, (done.folder / "pids").read_text().split())))
        return done

    return run


def test_the_command_keeps_its_streams_and_status_and_gets_the_stack(run_exec, default_stack):
    script = "import sys; print(input(), sys.executable, sys.argv[1], 'torch' in sys.modules); sys.exit(7)"
    done = run_exec("python", "-c", script, "--gpus", input="hello\n")
    assert (done.status, done.out) == (7, f"hello {default_stack.python} --gpus False\n")
    assert (done.report["schema"], done.report["devices"], done.findings) == (1, "virtual", [])


@pytest.mark.long
def test_a_script_may_install_virtual_devices_itself(run_script):
    done = run_script(f"from samestep import virtual; virtual.install(2)\n{MISPLACED}")
    assert [finding["signature"] for finding in done.findings] == ["placement:mul"]


def test_an_ordinary_crash_is_the_commands_own_business(run_exec):
    done = run_exec("sh", "-c", "python -c '1 / 0' || exit 5")
    assert (done.status, done.findings) == (5, [])
    assert "ZeroDivisionError" in done.err
    assert "nothing was checked" in done.err.splitlines()[-1]


@pytest.mark.parametrize(
    ("statement", "status", "words"),
    [("1 / 0", 1, "after ZeroDivisionError"), ("torch.cuda.CUDAGraph()", 3, "virtual")],
    ids=["a crash", "a refusal"],
)
def test_the_last_line_names_what_ended_the_command(run_script, statement, status, words):
    done = run_script(f"import torch\n{statement}\n")
    last = done.err.splitlines()[-1]
    assert ("no findings" in last, words in last, done.status) == (False, True, status), done.err


def test_a_program_of_another_environment_is_named(run_exec):
    """The stack has no pytest, so the one on PATH starts its own Python."""
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = run_exec("pytest", "--version", env={**os.environ, "PATH": search_path})
    assert re.search(rf"ran {re.escape(str(Path(sys.executable).parent))}/.*, which is not the Python of", done.err)


@pytest.mark.parametrize(
    ("command", "gpus", "options", "status", "cause"),
    [
        (["no-such-program"], 1, [], 2, "cannot run no-such-program"),
        ([], 1, [], 2, "Missing argument"),
        (["true"], 0, [], 2, "--gpus"),
        (["true"], 1, ["--timeout", 0], 2, "--timeout"),
        (["true"], 64, ["--devices", "cuda"], 3, "needs 64 GPU(s)"),
    ],
)
def test_a_wrong_call_names_its_cause(run_exec, command, gpus, options, status, cause):
    done = run_exec(*command, gpus=gpus, options=options)
    assert (done.status, done.out) == (status, "")
    assert cause in done.err


def test_an_existing_sitecustomize_still_runs_and_nothing_of_the_controller_leaks(run_exec):
    script = "import sitecustomize, importlib.util as u; print(sitecustomize.mine, u.find_spec('xdist'))"
    files = {"site/sitecustomize.py": "mine = True"}
    done = run_exec("python", "-c", script, files=files, env={**os.environ, "PYTHONPATH": "site"})
    assert done.out == "True None\n", done.err


def test_a_broken_rule_is_reported_even_if_a_wrapper_hides_the_status(run_exec):
    done = run_exec("sh", "-c", "python train.py; true", files={"train.py": MISPLACED})
    (finding,) = done.findings
    assert (done.status, finding["check"], done.out) == (1, "placement", "")
    assert finding["location"] == f"{done.folder}/train.py:4"
    assert re.search(
        r"FAILED placement: mul got tensors on cuda:1 and cpu\n.*:4 .*\n.*made at .*:2\n.*made at .*:3", done.err
    )


def test_keep_going_lists_every_line(run_script):
    done = run_script(MISPLACED, options=["--keep-going"])
    assert (done.status, done.out) == (1, "reached the end\n")
    assert [finding["kind"] for finding in done.findings] == ["mul", "cat"]


def test_a_healthy_program_has_no_finding_whatever_it_catches(run_script):
    script = """\
import threading
importer = threading.Thread(target=__import__, args=["torch"])
importer.start(), importer.join()
import torch
try:
    torch.ones(2).cuda() + torch.ones(2)
except RuntimeError:
    print("caught", torch.cuda.device_count())
model = torch.compile(torch.nn.Linear(2, 2).cuda())
print(model(torch.ones(2).cuda()).device, *model.state_dict())
"""
    done = run_script(script, gpus=4, env={**os.environ, "CUDA_VISIBLE_DEVICES": "1,3"})
    assert (done.status, done.findings) == (0, []), done.err
    assert done.out == "caught 2\ncuda:0 _orig_mod.weight _orig_mod.bias\n"
    assert "torch.compile runs eagerly" in done.err


def test_a_spawned_child_gets_devices_and_tensors_and_its_own_line_is_reported(run_script):
    script = """\
import torch
def child(index, tensor):
    tensor + torch.ones(2)
if __name__ == "__main__":
    torch.multiprocessing.spawn(child, args=(torch.ones(2, device="cuda:1"),))
"""
    done = run_script(script)
    (finding,) = done.findings
    assert (finding["message"], finding["source"]) == ("add got tensors on cuda:1 and cpu", "tensor + torch.ones(2)")


@pytest.mark.long
def test_accelerate_launch_trains_on_every_gpu(run_exec, free_port):
    script = """\
import torch
from accelerate import Accelerator
accelerator = Accelerator(mixed_precision="bf16")
model = accelerator.prepare(torch.nn.Linear(1, 1, bias=False))
accelerator.backward(model(torch.ones(1) + accelerator.process_index).sum())
gradients = accelerator.gather(model.module.weight.grad.flatten())
open(f"rank{accelerator.process_index}", "w").write(f"{gradients} {torch.distributed.get_backend()}")
accelerator.end_training()
"""
    launch = ["accelerate", "launch", "--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    done = run_exec(*launch, "train.py", files={"train.py": script})
    assert (done.status, done.findings) == (0, []), done.err
    assert (done.folder / "rank1").read_text() == "tensor([1.5000, 1.5000], device='cuda:1') nccl"


@pytest.mark.parametrize(
    ("second", "kind", "words"),
    [
        ("dist.all_reduce(x[:2])", "shape mismatch", r"all_reduce\(float32 \[2\]\) at .*train.py:10"),
        ("dist.barrier()", "kind mismatch", r"barrier\(\) at .*train.py:10"),
        ("sys.exit(0)", "rank left", r"called sys.exit\(0\) at .*train.py:10"),
        ("os.kill(os.getpid(), 9)", "rank left", r"was killed, after all_reduce.* at .*train.py:6"),
    ],
)
def test_ranks_that_disagree_are_reported_with_their_lines(run_ranks, second, kind, words):
    done = run_ranks("dist.all_reduce(x)", second)
    waited = time.time() - (done.folder / "pids").stat().st_mtime
    (finding,) = done.findings
    rows = dict(finding["details"])
    assert (done.status, finding["check"], finding["kind"]) == (1, "collectives", kind)
    assert re.search(r"at \S+train.py:8, called from \S+train.py:12$", rows["rank 0"]) and re.search(
        words, rows["rank 1"]
    )
    assert waited < 15


@pytest.mark.long
def test_ranks_that_wait_for_each_other_in_two_groups_are_reported(run_ranks):
    done = run_ranks("dist.new_group([0, 1]); dist.all_reduce(x)", "dist.all_reduce(x, group=dist.new_group([0, 1]))")
    assert [finding["kind"] for finding in done.findings] == ["order mismatch"]


@pytest.mark.long
def test_a_rank_that_never_joins_is_reported(run_exec, torchrun):
    script = (
        "import os\nif os.environ['RANK'] == '0':\n    import torch\n    torch.distributed.init_process_group('nccl')"
    )
    done = run_exec(*torchrun(2), "train.py", files={"train.py": script}, options=["--timeout", 120])
    assert [finding["message"] for finding in done.findings] == [
        "rank 1 exited while rank 0 waits for it in init_process_group()"
    ]


@pytest.mark.long
def test_a_rank_that_dies_of_a_misplaced_tensor_is_not_also_blamed_for_leaving(run_ranks):
    (finding,) = run_ranks("dist.all_reduce(x)", "x + x.cpu()").findings
    assert (finding["check"], finding["rank"]) == ("placement", 1)


@pytest.mark.long
def test_a_slow_rank_and_an_early_finisher_are_fine(run_ranks):
    done = run_ranks("time.sleep(2); dist.all_reduce(x); time.sleep(2)", "dist.all_reduce(x)")
    assert (done.status, done.findings) == (0, [])


def test_a_hang_ends_with_every_ranks_stack(run_ranks):
    done = run_ranks("dist.all_reduce(x)", "time.sleep(600)", timeout=12)
    (finding,) = done.findings
    assert (done.status, finding["check"]) == (1, "timeout")
    assert re.search(r"(?s)rank 0 .*in all_reduce.*train.py:8 in main.*rank 1 .*train.py:10 in main", done.err)


@pytest.mark.long
def test_the_journal_needs_no_virtual_devices(default_stack, tmp_path):
    script = """\
import os, pathlib, torch, torch.distributed as dist
from samestep.virtual.distributed import journal
journal.start(pathlib.Path("journals"))
rank = int(os.fork() == 0)
dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=2)
assert not torch.cuda.is_available()
torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))(torch.ones(2)).sum().backward()
dist.all_reduce(torch.ones(1, dtype=[torch.float32, torch.int32][rank]))
os._exit(0) if rank else os.wait()
"""
    command = [default_stack.python, "-c", script]
    subprocess.run(command, cwd=tmp_path, env=stack_environment(default_stack), check=True, timeout=120)
    assert [finding.kind for finding in JournalWatch(tmp_path / "journals").poll()] == ["dtype mismatch"]
    # DDP's reducer calls from C++: one bucket holds the weight and the bias.
    assert all(
        '"shapes": [[6]], "dtypes": ["float32"]' in file.read_text() for file in (tmp_path / "journals").iterdir()
    )
