"""Virtual devices that pose as real ones, and raise nothing but CUDA's errors, give the verdicts of virtual devices."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[3]


def verdicts(done):
    assert done.status == 0, done.out + done.err
    return {
        case["id"]: (case["status"], [(finding["signature"], finding["location"]) for finding in case["findings"]])
        for case in done.report["cases"]
    }


@pytest.mark.parametrize(
    "selection",
    [
        pytest.param(["upstream", "-k", "(device_map or offload or int8) and not ppo"], id="sample"),
        *(pytest.param([name], id=name) for name in ("full", "upstream")),
        pytest.param(
            [f"regressions/{name}" for name in ("f2-buffer-on-cpu", "f3-another-gpu", "f5-token-count")], id="f"
        ),
    ],
)
def test_scenarios_give_the_same_verdicts(cli, install_gpus, selection):
    on_virtual = verdicts(cli("run", *selection, "--devices", "virtual"))
    install_gpus(4)
    preloads = {"POSING_PRELOADS": "1"} if len(selection) == 1 else {}  # the short selections import as real ranks do
    done = cli("run", *selection, "--devices", "cuda", "--no-cache", env=preloads)
    assert {case["devices"] for case in done.report["cases"]} == {"cuda"}
    assert not [
        row for case in done.report["cases"] for f in case["findings"] for row in f["details"] if "made at" in row[1]
    ]
    assert verdicts(done) == on_virtual


@pytest.mark.parametrize(
    ("part", "agreeing"), [("rules", 4), ("memory", 1), ("check", 1), ("sandbox", 1), ("f1", 1), ("smoke", 8)]
)
def test_the_check_of_hardware(default_stack, install_gpus, part, agreeing):
    install_gpus(2)
    command = [sys.executable, ROOT / "dev.py", "gpu", "--python", default_stack.python, "--only", part]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-1].startswith(f"{agreeing} agree")) == (0, True), done


def test_the_check_of_hardware_fails_without_a_gpu(default_stack, install_gpus):
    install_gpus(1, reachable=False)
    done = subprocess.run(
        [sys.executable, ROOT / "dev.py", "gpu", "--python", default_stack.python], capture_output=True
    )
    assert (done.returncode, b"cannot use the GPU" in done.stderr) == (3, True)
