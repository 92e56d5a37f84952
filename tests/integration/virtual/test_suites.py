"""`pytest --samestep-gpus`, and pytest under `exec`, on small suites."""

import os
import re
import signal
import site
import subprocess
import sys
import sysconfig
import time
import types
import venv
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

SUITE = Path(__file__).parent / "suite"
WAITS = """\
import os, pathlib, time
def test_passes(): pass
def test_waits():
    pathlib.Path("pid").write_text(str(os.getpid()))
    time.sleep(600)
"""


def make_environment(folder, site_folders):
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    (packages / "others.pth").write_text("".join(f"import site; site.addsitedir({str(f)!r})\n" for f in site_folders))
    return folder / "bin/python"


@pytest.fixture(scope="module")
def own_python(default_stack, tmp_path_factory):
    """A user's environment, with torch, pytest and samestep in it."""
    folders = [default_stack.folders["torch"].parent, *site.getsitepackages()]
    return make_environment(tmp_path_factory.mktemp("own"), folders)


@pytest.fixture(scope="module")
def foreign_python(default_stack, tmp_path_factory):
    """An environment with torch and pytest, but without samestep, as a stack is."""
    links = tmp_path_factory.mktemp("links")
    for pattern in ("pytest", "pytest-*", "_pytest", "py.py", "pluggy*", "iniconfig"):
        for entry in Path(pytest.__file__).parents[1].glob(pattern):
            (links / entry.name).symlink_to(entry)
    return make_environment(tmp_path_factory.mktemp("foreign"), [default_stack.folders["torch"].parent, links])


def write_suite(folder):
    """The files are copied, so that this repository's settings and fixtures do not apply to them."""
    for file in SUITE.glob("*.py"):
        (folder / file.name.replace("plugin", "conftest").replace("cases", "test_cases")).write_text(file.read_text())
    return folder


def results_in(folder):
    """Return the outcome and the text of each test in the JUnit file."""
    cases = ElementTree.parse(folder / "junit.xml").iter("testcase")
    outcomes = {case.get("name"): next(iter(case), ElementTree.Element("passed")) for case in cases}
    return {name: (outcome.tag, outcome.text or "") for name, outcome in outcomes.items()}


def run_pytest(python, folder, *arguments, **variables):
    command = [python, "-m", "pytest", "--junitxml=junit.xml", "--samestep-devices=virtual", *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, timeout=900)
    results = results_in(folder) if (folder / "junit.xml").exists() else {}
    return types.SimpleNamespace(status=done.returncode, out=done.stdout, err=done.stderr, results=results)


def place_of(mark):
    lines = (SUITE / "cases.py").read_text().splitlines()
    (number,) = (number for number, line in enumerate(lines, start=1) if line.endswith(f"# {mark}"))
    return f"test_cases.py:{number}"


@pytest.fixture(scope="module")
def session(own_python, tmp_path_factory):
    folder = write_suite(tmp_path_factory.mktemp("suite"))
    options = ["--samestep-gpus", 2, "--samestep-gpu-memory", "1GiB", "--own-option", "-k", "not slow"]
    return run_pytest(own_python, folder, *options, MASTER_PORT="1234")


def test_the_session_ends_as_pytest_does(session):
    assert session.status == 1, session.err
    assert "samestep: 2 virtual GPUs" in session.out and "PytestAssertRewriteWarning" not in session.out
    assert re.search(r"= \d+ failed, \d+ passed, .*1 xfailed", session.out.splitlines()[-1])


@pytest.mark.parametrize(
    "name",
    [
        "devices",
        "caught_error",
        "healthy_ranks",
        "expected_error_in_a_rank",
        "pool_outlives_a_test",
        "ranks_afterwards",
    ],
)
def test_a_healthy_test_passes(session, name):
    assert session.results[f"test_{name}"] == ("passed", "")


@pytest.mark.parametrize(
    ("name", "kind", "second"),
    [
        ("mismatch[shape]", "shape mismatch", "shape"),
        ("mismatch[kind]", "kind mismatch", "kind"),
        ("mismatch[dtype]", "dtype mismatch", "dtype"),
        ("mismatch[early]", "rank 1 exited while rank 0 waits", "together"),
        ("mismatch_in_a_pool", "kind mismatch", "kind"),
        ("mismatch_under_unittest", "kind mismatch", "kind"),
    ],
)
def test_a_mismatch_fails_its_own_test_with_both_lines(session, name, kind, second):
    outcome, text = session.results[f"test_{name}"]
    assert outcome == "failure" and f"collectives: {kind}" in text
    assert re.search(rf"rank 0 .*{place_of('first')}\b.*\n +rank 1 .*{place_of(second)}\b", text)


def test_a_mismatch_can_be_an_expected_failure(session):
    assert session.results["test_known_mismatch"][0] == "skipped"


@pytest.mark.parametrize("name", ["here", "under_unittest", "in_a_rank", "in_a_loader_worker"])
def test_a_placement_error_says_where_its_tensors_were_made(session, name):
    outcome, text = session.results[f"test_misplaced_{name}"]
    assert outcome == "failure" and text.count("placement: mul got tensors on cuda:1 and cpu") == 1
    assert re.search(rf"cuda:1 +made at .*{place_of('weight')}\n +cpu +made at .*{place_of('mask')}", text)


def test_another_failure_is_not_blamed_on_a_caught_error(session):
    outcome, text = session.results["test_fails_after_a_caught_error"]
    assert outcome == "failure" and "placement:" not in text


@pytest.mark.long
def test_xdist_workers_answer_for_their_own_ranks(own_python, tmp_path):
    chosen = "test_mismatch[kind] or healthy_ranks or ranks_afterwards or misplaced_here"
    done = run_pytest(own_python, write_suite(tmp_path), "--samestep-gpus=2", "-n", 2, "-k", chosen)
    assert {name: outcome for name, (outcome, _) in done.results.items()} == {
        "test_mismatch[kind]": "failure",
        "test_misplaced_here": "failure",
        "test_healthy_ranks": "passed",
        "test_ranks_afterwards": "passed",
    }
    assert place_of("kind") in done.results["test_mismatch[kind]"][1] and place_of("weight") in done.out


@pytest.mark.long
def test_spawned_and_launched_ranks_in_a_stack_that_is_built_for_the_suite(tmp_path):
    done = run_pytest(sys.executable, write_suite(tmp_path), "--samestep-gpus=2", "-k", "slow")
    assert len(done.results) == 4, done.err
    for way in ("spawn", "torchrun"):
        assert done.results[f"test_slow_{way}[none]"] == ("passed", "")
        assert place_of("kind") in done.results[f"test_slow_{way}[kind]"][1]


@pytest.mark.long
def test_under_exec_the_session_goes_on_and_the_finding_is_reported(run_exec, foreign_python, tmp_path):
    options = [f"--junitxml={tmp_path}/junit.xml", "-k", "test_mismatch[kind] or ranks_afterwards"]
    done = run_exec("python", "-m", "pytest", write_suite(tmp_path), *options, stack=["--python", foreign_python])
    assert [outcome for outcome, _ in results_in(tmp_path).values()] == ["failure", "passed"]
    assert (done.status, done.report["exit_status"], [f["kind"] for f in done.findings]) == (1, 1, ["kind mismatch"])


def test_another_environment_runs_the_suite_with_the_projects_settings(foreign_python, tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\npython_functions = check_*\naddopts = --samestep-no-cache\n")
    (tmp_path / "test_it.py").write_text(
        f"import sys\ndef check_it(): assert sys.executable == {str(foreign_python)!r}"
    )
    done = run_pytest(sys.executable, tmp_path, "--samestep-gpus", 3, "--samestep-python", foreign_python)
    assert (done.status, done.results) == (0, {"check_it": ("passed", "")}), done.err
    assert "samestep: 3 virtual GPUs" in done.out


@pytest.mark.parametrize(
    ("arguments", "variables", "cause"),
    [
        (["--samestep-gpus=0"], {}, "expected a number from 1 to 64"),
        (["--samestep-gpus=2", "--samestep-gpu-memory=8"], {}, "such as 8GiB"),
        (["--samestep-gpu-memory=8GiB"], {}, "needs --samestep-gpus"),
        (["--samestep-gpus=2"], {"WORLD_SIZE": "2"}, "samestep exec --gpus 2"),
        (["--samestep-gpus=2", f"--samestep-python={sys.executable}"], {}, "lacks torch"),
    ],
)
def test_a_wrong_call_names_its_cause(tmp_path, arguments, variables, cause):
    done = run_pytest(sys.executable, tmp_path, *arguments, **variables)
    assert done.status == pytest.ExitCode.USAGE_ERROR and cause in done.err


@pytest.mark.long
def test_ctrl_c_gives_pytests_summary_and_leaves_no_process(foreign_python, tmp_path):
    (tmp_path / "test_it.py").write_text(WAITS)
    command = [sys.executable, "-m", "pytest", "--samestep-gpus=1", f"--samestep-python={foreign_python}"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as outer:
        while outer.poll() is None and not ((tmp_path / "pid").exists() and (tmp_path / "pid").read_text()):
            time.sleep(0.05)
        outer.send_signal(signal.SIGINT)
        out, _ = outer.communicate(timeout=60)
    assert outer.returncode == pytest.ExitCode.INTERRUPTED and "1 passed" in out
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))
