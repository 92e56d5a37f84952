"""`samestep nightly`, as a whole."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from samestep.cli import main
from samestep.engine.results import CaseResult
from samestep.engine.session import Session
from samestep.errors import CannotRun
from samestep.records.finding import Finding

SPLIT = "trainer: causal_lm\nparallelism: device_map\n"


@pytest.mark.parametrize(
    ("trouble", "status", "obstacle"),
    [(CannotRun("no network"), 1, "no network"), (KeyboardInterrupt(), 130, "the search did not finish")],
)
def test_a_finding_stays_red_and_is_reported_when_its_search_fails(tmp_path, monkeypatch, trouble, status, obstacle):
    def run(session, case, stack=None, base=None):
        if stack:  # only a probe names one
            raise trouble
        return CaseResult(case, status="failed", findings=[Finding("crash", "``` <b>", kind="KeyError")])

    monkeypatch.setattr(Session, "run_case", run)
    monkeypatch.chdir(tmp_path)
    Path("split.yaml").write_text(SPLIT)
    Path("summary.md").write_text("an earlier step")
    done = CliRunner().invoke(main, ["nightly", "split.yaml", "--summary", "summary.md", "--json", "report.json"])
    assert done.exit_code == status, done.output
    assert [culprit["obstacle"] for culprit in json.loads(Path("report.json").read_text())["culprits"]] == [obstacle]
    summary = Path("summary.md").read_text()
    assert summary.startswith("an earlier step\n## samestep nightly: 1 distinct failure\n")
    assert "Tested the newest releases as of 20" in summary
    assert f"````text\ncrash: ``` <b>\n  cases   causal_lm-device_map\n  stopped {obstacle}\n````" in summary
    assert "`causal_lm-device_map` failed" in summary


def test_a_gpu_job_without_a_gpu_is_red_and_says_why(cli, tmp_path):
    (tmp_path / "split.yaml").write_text(SPLIT)
    arguments = ["split.yaml", "--stack", "pinned", "--devices", "cuda", "--summary", "summary.md"]
    done = cli("nightly", *arguments, env={"CUDA_VISIBLE_DEVICES": ""})
    assert (done.status, done.report["culprits"]) == (3, [])
    assert "--devices cuda" in (tmp_path / "summary.md").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--python", "python3"], "cannot take --python"),
        (["--devices", "both"], "one kind of device"),
        (["--base-as-of", "yesterday"], "--base-as-of: expected a date"),
        (["--head", "trl=1"], "--head: 'trl=1' is not a requirement"),
    ],
)
def test_a_wrong_call_is_explained(arguments, message):
    done = CliRunner().invoke(main, ["nightly", *arguments])
    assert (done.exit_code, message in done.stderr) == (2, True), done.output
