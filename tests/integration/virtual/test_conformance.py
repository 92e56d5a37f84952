"""Virtual devices against the recording from a real GPU, and against the rules that nobody has recorded yet."""

import functools
import json
import re
from pathlib import Path

import pytest

from samestep.stacks.provider import StackChoice, StackProvider

FOLDER = Path(__file__).parents[3] / "conformance"
RECORDED = json.loads((FOLDER / "recorded.json").read_text())
UNRECORDED = json.loads((FOLDER / "unrecorded.json").read_text())
TORCHES = [
    pytest.param(None, id="default"),
    pytest.param("2.5.1", id="cuda-build-2.5.1", marks=pytest.mark.long),
    pytest.param("2.16.0", id="cuda-build-2.16.0", marks=pytest.mark.long),
]
#: The one error that a CPU kernel raises by itself, in words of its own.
WORDED_BY_THE_CPU = {"no_amp_linear_mixed_dtype"}


@pytest.fixture(scope="module")
def replay(run_exec, torchrun):
    @functools.cache
    def run(torch, file, gpus, world_size=None):
        stack = None
        if torch:
            built = StackProvider().get(StackChoice((f"torch=={torch}",)), cuda=True)
            assert built.has_cuda_torch
            stack = ["--python", built.python]
        launcher, mode = (torchrun(world_size), ["--nccl"]) if world_size else (["python"], [])
        return run_exec(*launcher, FOLDER / "record.py", FOLDER / file, "out.json", *mode, gpus=gpus, stack=stack)

    def outcomes(torch, file, gpus, world_size=None):
        done = run(torch, file, gpus, world_size)
        assert (done.status, done.findings) == (0, []), done.err
        document = json.loads((done.folder / "out.json").read_text())
        assert document["meta"]["gpu"] == "Virtual GPU"
        cases = document["nccl" if world_size else "cases"]
        return {case["name"]: case for case in cases if case.get("world_size") == world_size}

    return outcomes


def verdict(case, torch):
    kind = case.get("error_type")
    if kind == "AcceleratorError" and torch == "2.5.1":
        kind = "RuntimeError"  # its base class; the subclass came later
    return case["outcome"], case.get("result"), kind


def words(case):
    """The message, with the members of sets in order."""
    return re.sub(r"\{(.*?)\}", lambda found: str(sorted(found[1].split(", "))), case.get("message", ""))


def assert_agrees(actual, expected, torch):
    assert verdict(actual, torch) == verdict(expected, torch), actual
    # Other releases word their own errors differently.
    if "message" in expected and torch is None and expected["name"] not in WORDED_BY_THE_CPU:
        assert words(actual) == words(expected)


@pytest.mark.parametrize("case", RECORDED["cases"], ids=lambda case: case["name"])
@pytest.mark.parametrize("torch", TORCHES)
def test_recorded_rule(replay, torch, case):
    assert_agrees(replay(torch, "recorded.json", 1)[case["name"]], case, torch)


@pytest.mark.parametrize("case", RECORDED["nccl"], ids=lambda case: f"{case['name']}-{case['world_size']}")
@pytest.mark.parametrize("torch", TORCHES)
def test_recorded_nccl_call(replay, torch, case):
    assert_agrees(replay(torch, "recorded.json", 1, case["world_size"])[case["name"]], case, torch)


@pytest.mark.parametrize("case", UNRECORDED["cases"], ids=lambda case: case["name"])
@pytest.mark.parametrize("torch", TORCHES)
def test_unrecorded_rule(replay, torch, case):
    assert_agrees(replay(torch, "unrecorded.json", 2)[case["name"]], case, torch)


def test_the_recorder_refuses_the_wrong_number_of_gpus(run_exec):
    done = run_exec("python", FOLDER / "record.py", FOLDER / "recorded.json", "out.json", gpus=2)
    assert done.status == 2
    assert "assume 1 GPU(s), and 2 are visible" in done.err
