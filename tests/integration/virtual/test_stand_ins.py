"""Stand-ins for compiled GPU code. The checks under `stand_ins/` need torch, and so run in a stack."""

import functools
import json
import re
import subprocess
from pathlib import Path

import pytest

from samestep.launch.environment import worker_environment
from samestep.stacks.provider import StackChoice, StackProvider

HERE = Path(__file__).parent
KERNEL = """\
import triton, triton.language as tl
@triton.autotune(configs=[triton.Config({"SIZE": 2}, num_warps=4)], key=[])
@triton.jit(debug=True)
def clear(pointer, SIZE: tl.constexpr):
    tl.store(pointer + tl.arange(0, SIZE), 0.0)
print("defined")
"""


def checks_in(*files):
    texts = {file: (HERE / f"stand_ins/{file}.py").read_text() for file in files}
    return [(file, name) for file in files for name in re.findall(r"^def (check_\w+)", texts[file], re.MULTILINE)]


@pytest.fixture(scope="module")
def failures(default_stack, tmp_path_factory):
    @functools.cache
    def run(file, *packages):
        stack = StackProvider().get(StackChoice(packages)) if packages else default_stack
        results = tmp_path_factory.mktemp(file) / "results.json"
        command = [stack.python, HERE / "in_stack/runner.py", HERE / f"stand_ins/{file}.py", results]
        environment = worker_environment(stack, "virtual") | {"HF_HUB_OFFLINE": "1"}
        subprocess.run(command, env=environment, check=True, timeout=900)
        return json.loads(results.read_text())

    return run


@pytest.mark.parametrize(("file", "name"), checks_in("flash", "models"))
def test_stand_in(failures, file, name):
    assert not (failure := failures(file)[name]), failure


@pytest.mark.long
@pytest.mark.parametrize(("file", "name"), checks_in("interpreted"))
@pytest.mark.parametrize("triton", ["triton", "triton==3.4.0"])
def test_in_tritons_interpreter(failures, triton, file, name):
    assert not (failure := failures(file, "liger-kernel==0.8.7", triton)[name]), failure


@pytest.mark.parametrize(
    "launch",
    [
        "clear[(1,)](None)",
        "try: clear[(1,)](None)\nexcept Exception as error: raise ValueError('the loss failed') from error",
        "import sys\ntry: clear[(1,)](None)\nexcept Exception: sys.exit(1)",
    ],
    ids=["uncaught", "wrapped", "exit"],
)
def test_without_triton_a_kernel_is_defined_and_its_launch_is_refused(run_exec, launch):
    done = run_exec("python", "train.py", files={"train.py": KERNEL + launch})
    assert (done.status, done.out) == (3, "defined\n"), done.err
    last_words = " ".join(done.err.split()).rpartition("The Triton kernel __main__.clear cannot run")[2]
    assert last_words.endswith("Add --with triton to interpret it, or turn off the option that launches it.")


def test_vllm_refuses_by_name_what_its_stand_in_lacks(run_exec):
    done = run_exec("python", "train.py", files={"train.py": "from vllm import AsyncLLMEngine; AsyncLLMEngine()"})
    assert (done.status, "AsyncLLMEngine" in done.err.splitlines()[-1]) == (3, True), done.err


def test_a_refusal_that_the_program_recovers_from_changes_nothing(run_exec):
    script = KERNEL + "try: clear[(1,)](None)\nexcept NotImplementedError: pass\nraise KeyError('its own')"
    assert run_exec("python", "train.py", files={"train.py": script}).status == 1
