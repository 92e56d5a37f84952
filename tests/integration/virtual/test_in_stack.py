"""The checks under `in_stack/`, which need torch and so run in a stack."""

import functools
import json
import re
import subprocess
from pathlib import Path

import pytest

from samestep.launch.environment import worker_environment
from samestep.stacks.provider import StackChoice, StackProvider

FOLDER = Path(__file__).parent / "in_stack"
CHECKS = [
    (file.stem, name)
    for file in sorted(FOLDER.glob("*.py"))
    for name in re.findall(r"^def check_(\w+)", file.read_text(), re.MULTILINE)
]


@pytest.fixture(scope="module")
def failures(default_stack, tmp_path_factory):
    @functools.cache
    def run(file, torch=None):
        stack = StackProvider().get(StackChoice((f"torch=={torch}",)), cuda=True) if torch else default_stack
        results = tmp_path_factory.mktemp(file.stem) / "results.json"
        command = [stack.python, FOLDER / "runner.py", file, results]
        subprocess.run(command, env=worker_environment(stack, "virtual"), check=True, timeout=900)
        return json.loads(results.read_text())

    return run


@pytest.mark.parametrize(("file", "name"), CHECKS)
def test_in_stack(failures, file, name):
    failure = failures(FOLDER / f"{file}.py")[f"check_{name}"]
    assert not failure, failure


@pytest.mark.long
@pytest.mark.parametrize(("file", "name"), [check for check in CHECKS if check[0] != "libraries"])
@pytest.mark.parametrize("torch", ["2.5.1", "2.16.0"])
def test_on_a_cuda_build_of_torch(failures, torch, file, name):
    failure = failures(FOLDER / f"{file}.py", torch)[f"check_{name}"]
    assert not failure, failure


def test_the_runner_reports_a_failure_and_a_death(failures, tmp_path):
    file = tmp_path / "bad.py"
    file.write_text("import os\ndef check_fails(): assert 1 == 2\ndef check_dies(): os._exit(1)\n")
    assert "AssertionError" in failures(file)["check_fails"]
    assert "wait status" in failures(file)["check_dies"]
