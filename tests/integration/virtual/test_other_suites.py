"""The GPU tests of accelerate, PEFT and DeepSpeed, fetched as this runs, under `pytest --samestep-gpus`."""

import collections
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from samestep.stacks.provider import StackChoice, StackProvider
from support import large_model, source_packages

pytestmark = pytest.mark.long

PLUGINS = Path(__file__).parent / "other_suites"
TEST_TOOLS = ("pytest", "pytest-xdist", "parameterized", "scipy", "torchdata", "diffusers", "pillow")
#: DeepSpeed's source package has no tests, so they come from the tag of the installed release.
DEEPSPEED = "0.19.5"
DEEPSPEED_TRAINING = "checkpoint comm pipe runtime ops/adam ops/adagrad ops/lion v1/half_precision v1/moe v1/zero"
DEEPSPEED_SAMPLE = 100
NEEDS_NETWORK = re.compile(r"OfflineModeIsEnabled|LocalEntryNotFoundError|[Oo]ffline mode|couldn't connect to")
LEAST_SHARE = 0.98


@pytest.fixture
def run_pytest(tmp_path):
    def run(*command, folder):
        paths = os.pathsep.join(filter(None, [str(PLUGINS), os.environ.get("PYTHONPATH")]))
        # DeepSpeed's tests ask nvidia-smi for the GPUs unless they are listed.
        own = {"PYTHONPATH": paths, "HF_HOME": str(tmp_path / "hf"), "CUDA_VISIBLE_DEVICES": "0,1"}
        environment = {**os.environ, **large_model.OFFLINE, "OMP_NUM_THREADS": "1", **own}
        options = ["-p", "gpu_selection", "--continue-on-collection-errors", f"--basetemp={tmp_path / 'temp'}"]
        with (tmp_path / "pytest.log").open("a") as log:
            subprocess.run([*command, *options], cwd=folder, env=environment, stdout=log, stderr=log, timeout=3000)

    return run


@pytest.fixture
def run_on_gpus(run_pytest, tmp_path):
    """Returns the names of the tests by their outcome."""

    def run(stack, *arguments, folder):
        report = tmp_path / "junit.xml"
        gpus = ["--samestep-gpus=2", "--samestep-devices=virtual", f"--samestep-python={stack.python}"]
        run_pytest(sys.executable, "-m", "pytest", *gpus, f"--junitxml={report}", *arguments, folder=folder)
        assert report.exists(), (tmp_path / "pytest.log").read_text()
        outcomes = collections.defaultdict(list)
        for case in ElementTree.parse(report).iter("testcase"):
            outcomes[outcome_of(case)].append(f"{case.get('classname')}::{case.get('name')}")
        print({outcome: len(names) for outcome, names in outcomes.items()}, *outcomes["failed"], sep="\n")
        return outcomes

    return run


def outcome_of(case):
    problems = [*case.iter("failure"), *case.iter("error")]
    if problems:
        return "needs the network" if any(NEEDS_NETWORK.search(each.text or "") for each in problems) else "failed"
    return "passed" if case.find("skipped") is None else "skipped"


def assert_enough_pass(outcomes, least):
    passed, failed = len(outcomes["passed"]), outcomes["failed"]
    assert passed >= least
    assert passed >= LEAST_SHARE * (passed + len(failed)), failed


@pytest.mark.parametrize(("package", "least"), [("accelerate", 55), ("peft", 25)])
def test_the_tests_that_are_skipped_without_gpus(run_pytest, run_on_gpus, tmp_path, package, least):
    stack = StackProvider().get(StackChoice(TEST_TOOLS))
    source = source_packages.unpack(package, stack.packages[package], tmp_path)
    # PEFT's package lacks this file, which its relative imports need. Its settings ask for a coverage plugin.
    (source / "tests/__init__.py").touch()
    gated = re.compile(r"require_(cuda|non_cpu|multi|single|torch_(multi_)?(gpu|acc)|bnb|bits)|cuda\.is_available")
    files = [str(file.relative_to(source)) for file in sorted(source.glob("tests/test_*.py"))]
    files = [file for file in files if file != "tests/test_examples.py"]  # its scripts are not in the package
    arguments = ["-o", "addopts=", *(file for file in files if gated.search((source / file).read_text()))]
    skipped = tmp_path / "skipped.json"
    run_pytest(stack.python, "-m", "pytest", "--collect-only", f"--list-skipped={skipped}", *arguments, folder=source)
    memory = "--samestep-gpu-memory=2GiB"  # some tests fill a GPU, which must then fit into this machine's memory
    assert_enough_pass(run_on_gpus(stack, memory, f"--only={skipped}", *arguments, folder=source), least)


def test_a_sample_of_deepspeed_s_tests_of_training(run_on_gpus, tmp_path):
    stack = StackProvider().get(StackChoice(("pytest<8.4", "triton", f"deepspeed=={DEEPSPEED}")))
    source = "https://github.com/deepspeedai/DeepSpeed"
    subprocess.run(["git", "clone", "--quiet", "--depth=1", f"--branch=v{DEEPSPEED}", source], cwd=tmp_path, check=True)
    tests = shutil.move(tmp_path / "DeepSpeed/tests", tmp_path)  # beside the checkout, they would import that instead
    folders = [f"unit/{name}" for name in DEEPSPEED_TRAINING.split()]
    without_mup = "--ignore=unit/runtime/test_mup_optimizers.py"  # that package would bring torchvision
    options = [f"--sample={DEEPSPEED_SAMPLE}", "--preload=deepspeed", without_mup]
    assert_enough_pass(run_on_gpus(stack, *options, *folders, folder=tests), 75)
