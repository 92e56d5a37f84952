"""Which files the reports go to, and what they say when a run or an output goes wrong."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from samestep.cli import main
from samestep.report import text
from support.runs import train_on_paper

FILES = {"json": Path("r.json"), "junit": Path("r.xml"), "html": Path("r.html"), "markdown": Path("r.md")}
REPORTS = [f"--{kind}={file}" for kind, file in FILES.items()]
SCENARIO = "matrix: {seed: [0, 1, 2]}\n"
#: The command in a process of its own, which sends itself the signal in its first argument during the second case.
ON_PAPER = """
import os, sys, pytest
from samestep.cli import main
from support.runs import train_on_paper
stop = lambda stack, run: run.job.training.seed == 1 and os.kill(os.getpid(), int(sys.argv[1]))
train_on_paper(pytest.MonkeyPatch(), stop)
main(["run", "s.yaml", "-j1", *sys.argv[2:]])
"""
needs_full_device = pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")


@pytest.fixture(autouse=True)
def on_paper(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train_on_paper(monkeypatch)
    Path("s.yaml").write_text(SCENARIO)


def samestep(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def in_own_process(stop=0, **streams):
    path = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, "-c", ON_PAPER, str(int(stop)), *REPORTS]
    return subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, stderr=subprocess.PIPE, text=True, **streams)


@pytest.mark.parametrize("stop", [signal.SIGHUP, signal.SIGKILL])
def test_every_report_of_an_unfinished_run_says_so(stop):
    assert samestep("run", "s.yaml", *REPORTS).exit_code == 0
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may be running under nohup
    done = in_own_process(stop, stdout=subprocess.PIPE)
    signal.signal(signal.SIGHUP, previous)
    assert done.returncode == (-stop if stop == signal.SIGKILL else 130)
    assert stop == signal.SIGKILL or "2 of 3 cases did not finish" in done.stdout
    report, suite = json.loads(FILES["json"].read_text()), ElementTree.parse(FILES["junit"]).find("testsuite")
    assert (len(report["cases"]) <= 1, report["selected"]) == (True, 3)
    assert (suite.get("tests"), int(suite.get("errors")) >= 2) == ("3", True)
    assert "cut short" in suite.find("testcase/error").get("message")
    assert all("Incomplete" in FILES[kind].read_text() for kind in ("html", "markdown"))


@pytest.mark.parametrize(
    "call",
    [
        ["run", "missing.yaml", *REPORTS],
        ["run", "--no-such-flag", "s.yaml", *REPORTS],
        ["run", "-j0", *REPORTS, "--shard"],
        ["check", "--gups", "2", *REPORTS, "--", "train", "--help"],
    ],
)
def test_a_wrong_call_leaves_no_earlier_report(call):
    assert samestep("run", "s.yaml", *REPORTS).exit_code == 0
    assert samestep(*call).exit_code == 2
    assert [file for file in FILES.values() if file.exists()] == []


def test_a_report_stays_if_it_is_read_or_only_mentioned():
    samestep("run", "s.yaml", "--json=r.json")
    samestep("run", "--json=r.json", "--help")
    samestep("check", "train", "--json=r.json")
    samestep("check", "--", "train", "--json=r.json")
    assert samestep("report", "r.json", "--json=r.json").exit_code == 0
    assert len(json.loads(Path("r.json").read_text())["cases"]) == 3


@pytest.mark.parametrize(
    "call", [*(["run", f"--{kind}"] for kind in FILES), ["list", "--json"], ["nightly", "--summary"]], ids=" ".join
)
def test_a_file_that_is_no_report_is_not_overwritten(call):
    Path("b.yaml").write_text(SCENARIO)
    done = samestep(*call, "s.yaml", "b.yaml")
    assert (done.exit_code, Path("s.yaml").read_text()) == (2, SCENARIO)
    assert done.stderr.startswith(f"error: {call[1]}: ") and "s.yaml" in done.stderr


@pytest.mark.parametrize("name", ["notes.md", "fd/notes.md"])
def test_notes_about_samestep_are_not_taken_for_a_report_or_a_stream(name):
    Path("fd").mkdir()
    Path(name).write_text(own := "## samestep: what we decided\n")
    assert (samestep("run", "s.yaml", f"--markdown={name}").exit_code, Path(name).read_text()) == (2, own)


@pytest.mark.parametrize("key", ["learning_rate", "command", "cases", "root", "shard", "package"])
def test_a_json_file_with_a_schema_of_its_own_is_not_taken_for_a_report(key):
    Path("mine.json").write_text(own := json.dumps({"schema": 1, key: [{"id": 1}]}, indent=2))
    assert (samestep("run", "s.yaml", "--json=mine.json").exit_code, Path("mine.json").read_text()) == (2, own)


@pytest.mark.parametrize("call", [["run", "s.yaml"], ["list", "s.yaml"], ["probe", "s.yaml"], ["cache", "list"]])
def test_a_command_replaces_its_own_earlier_json(call):
    assert [samestep(*call, "--json=r.json").exit_code for _ in range(2)] == [0, 0]


@pytest.mark.parametrize(
    "line",
    [
        "parallelism: ~nobody0/a.yaml",
        "trainer: ~nobody0/a.py:f",
        "model: ~nobody0/m",
        "stack: {packages: [~nobody0/p]}",
    ],
)
def test_the_home_of_an_unknown_user_in_a_scenario_is_a_wrong_call(line):
    Path("s.yaml").write_text(line)
    done = samestep("list", "s.yaml")
    assert (done.exit_code, "s.yaml:1" in done.stderr, "~nobody0" in done.stderr) == (2, True, True), done.stderr


def test_a_page_replaces_neither_its_own_input_nor_notes_on_samestep():
    samestep("run", "s.yaml", "--json=r.json")
    Path("notes.md").write_text("## samestep notes\n")
    before = [Path(name).read_text() for name in ("r.json", "notes.md")]
    assert samestep("report", "r.json", "--html=r.json").exit_code == 2
    assert samestep("report", "r.json", "--markdown=notes.md").exit_code == 2
    assert [Path(name).read_text() for name in ("r.json", "notes.md")] == before


@pytest.mark.parametrize("option", ["--json=loop", f"--json={'n' * 300}", "--with=~nobody0/r.txt", "--with=~nobody0/p"])
def test_a_path_that_leads_nowhere_is_a_wrong_call(option):
    Path("loop").symlink_to("loop")
    done = samestep("run", "s.yaml", option)
    assert (done.exit_code, done.stderr.startswith(f"error: {option.partition('=')[0]}: ")) == (2, True)


def test_two_reports_cannot_share_a_file():
    done = samestep("run", "s.yaml", "--json=out", "--html=./out")
    assert (done.exit_code, "another report is written to out" in done.stderr) == (2, True)


@needs_full_device
@pytest.mark.parametrize("failing", FILES)
def test_one_failed_output_does_not_lose_the_others(failing):
    done = samestep("run", "s.yaml", *REPORTS, f"--{failing}=/dev/full")
    assert (done.exit_code, "cannot write /dev/full" in done.stderr, "3 passed" in done.stdout) == (3, True, True)
    others = [file.read_text() for kind, file in FILES.items() if kind != failing]
    assert [page for page in others if "cut short" in page or not page] == []


@pytest.mark.parametrize(("output", "status"), [("pipe", 0), pytest.param("/dev/full", 3, marks=needs_full_device)])
def test_a_failing_standard_output_is_no_finding_and_loses_no_report(output, status):
    read_end, write_end = os.pipe()
    os.close(read_end)
    with os.fdopen(write_end) as pipe, Path(os.devnull if output == "pipe" else output).open("w") as device:
        done = in_own_process(stdout=pipe if output == "pipe" else device)
    assert (done.returncode, "cannot write to standard output" in done.stderr) == (status, bool(status)), done.stderr
    assert [case["status"] for case in json.loads(FILES["json"].read_text())["cases"]] == ["passed"] * 3


def test_a_fault_of_samestep_is_no_finding(monkeypatch):
    train_on_paper(monkeypatch, lambda stack, run: 1 / 0)
    done = samestep("run", "s.yaml", "--junit=r.xml")
    assert (done.exit_code, "ZeroDivisionError" in done.stderr) == (3, True)
    assert ElementTree.parse("r.xml").find("testsuite").get("errors") == "3"


def test_a_large_report_does_not_hold_each_case_against_all_others(monkeypatch):
    looked_at = []
    monkeypatch.setattr(text, "searched_text", lambda case: looked_at.append(case) or case.id)
    Path("s.yaml").write_text(f"parallelism: fsdp2\ngpus: 1\nmatrix: {{seed: {list(range(300))}}}")
    samestep("run", "s.yaml", "--json=r.json")
    last = json.loads(Path("r.json").read_text())["cases"][-1]
    assert (last["rerun"], len(looked_at) <= 300) == (f"samestep run s.yaml --case {last['id']}", True)
