"""`samestep submit` through the real submitit, on a stand-in for Slurm."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from samestep.cli import main
from samestep.cli.submit_command import job_entries
from samestep.engine.results import CaseResult
from samestep.launch.slurm import FinishedJob
from samestep.records.finding import Finding
from samestep.report.json_report import cases_json
from samestep.scenario.case import Case
from samestep.scenario.settings import Settings

#: Cases that come back with a verdict at once: no stack can run them.
IMPOSSIBLE = "trainer: sft\nparallelism: device_map\ngpus: 1\nmatrix:\n  seed: [1, 2, 3]\n"


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """The folder in which the stand-in keeps what it was told."""
    folder = tmp_path / "slurm"
    folder.mkdir()
    for name in ("sbatch", "srun", "squeue", "scancel"):
        words = [sys.executable, "-IS", str(Path(__file__).with_name("toy_slurm.py")), str(folder), name]
        (folder / name).write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my cases.yaml").write_text(IMPOSSIBLE)
    return folder


def test_shards_are_merged_and_a_job_that_dies_is_an_error_with_its_log(slurm, cli, tmp_path):
    resources = ["--partition", "a b", "--gpus-per-node", 2, "--time", 5, "--sbatch", "exclusive"]
    done = cli("submit", "my cases.yaml", "--shards", 2, *resources, "--junit", "j.xml", env={"TOY_DYING_JOB": "7_1"})
    assert done.status == 3
    statuses = {case["settings"]["seed"]: case["status"] for case in done.report["cases"]}
    assert statuses == {1: "skipped", 2: "error", 3: "skipped"}
    assert "job 7_1 died" in done.out
    assert "oom-kill" in done.out
    assert ElementTree.parse(tmp_path / "j.xml").find("testsuite").get("errors") == "1"
    asked = {line.removeprefix("#SBATCH ") for line in (slurm / "script").read_text().splitlines()}
    assert {"--partition='a b'", "--gpus-per-node=2", "--time=5", "--exclusive", "--array=0-1%2"} <= asked
    assert not (slurm / "cancelled").exists()


@pytest.mark.parametrize(("status", "last"), [(1, "failed"), (130, "error"), (None, "error")])
def test_ranks_that_die_with_their_job_are_no_finding(tmp_path, status, last):
    findings = [Finding("parity", "differs"), Finding("crash", "rank 0 was killed by SIGTERM", kind="rank died")]
    results = [
        CaseResult(Case(found.check, Settings(), file=tmp_path), status="failed", findings=[found])
        for found in findings
    ]
    (tmp_path / "shard.json").write_text(cases_json(results))
    ending = FinishedJob(0, "7", status, tmp_path / "log")
    entries = job_entries([result.case for result in results], tmp_path / "shard.json", ending)
    assert [entry["status"] for entry in entries] == ["failed", last]


def test_an_interruption_cancels_the_jobs(slurm):
    command = [sys.executable, "-m", "samestep", "submit", "my cases.yaml", "--shards", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env={**os.environ, "TOY_PENDING": "1"}) as waiter:
        assert "submitted job 7" in waiter.stdout.readline()
        waiter.send_signal(signal.SIGINT)
        assert waiter.wait(60) == 130
    assert (slurm / "cancelled").read_text() == "7"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--partition", "missing"], 3, "cannot submit: sbatch: error: invalid partition"),
        (["--partition", "a\ntouch b"], 2, "is not an option of sbatch"),
        (["--sbatch", "array=1-9"], 2, "samestep sets array itself"),
        (["--shard", "1/2"], 2, "give their number with --shards"),
        (["--folder", "50%j"], 2, "Slurm cannot write to"),
        (["-k", "nothing"], 2, "selects none"),
    ],
)
def test_a_wrong_call_is_explained(slurm, arguments, status, message):
    done = CliRunner().invoke(main, ["submit", "my cases.yaml", *arguments])
    assert (done.exit_code, message in done.stderr) == (status, True), done.output


def test_what_is_missing_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    done = CliRunner().invoke(main, ["submit"])
    assert (done.exit_code, "PATH lacks sbatch" in done.stderr) == (3, True)
    monkeypatch.setitem(sys.modules, "submitit", None)
    done = CliRunner().invoke(main, ["submit"])
    assert (done.exit_code, "`slurm` extra" in done.stderr) == (3, True)
