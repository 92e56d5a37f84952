"""Scenarios and calls that would otherwise be green without a look, or red without a fault."""

import itertools
import json
import threading
import types
from pathlib import Path

import pytest
from click.testing import CliRunner

import samestep
from samestep.cli import main
from samestep.launch.supervisor import Supervisor
from samestep.progress import ignore
from samestep.records import codec
from samestep.records.events import Event, Outcome
from samestep.records.finding import Finding
from samestep.records.job import RunFolder
from samestep.scenario.load import load_cases, shipped_folder
from samestep.scenario.settings import Settings
from samestep.stacks.provider import StackProvider
from support.runs import healthy, train_on_paper


@pytest.fixture(autouse=True)
def on_paper(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train_on_paper(monkeypatch)


IDLE = """\
matrix: {trainer: [sft, dpo], parallelism: [single, ddp], quantization: [none, nf4]}
exclude:
  - {trainer: dpo, adapter: lora}
  - {trainer: ppo}
  - {parallelism: ddp, gpus: 1}
expect:
  - {when: {trainer: sft}, versions: trl<1, check: crash, reason: old}
  - {when: {trainer: dpo, quantization: nf4}, check: crash, reason: excluded}
"""


@pytest.mark.parametrize(("command", "coverage"), [("list", "full"), ("list", "pairwise"), ("run", "full")])
def test_entries_that_match_nothing_get_a_warning_and_the_file_runs(command, coverage):
    Path("s.yaml").write_text(f"{IDLE}coverage: {coverage}\n")
    done = CliRunner().invoke(main, [command, "s.yaml"])
    assert done.exit_code == 0, done.output
    assert [line.split(": ")[:2] for line in done.stderr.splitlines()] == [
        ["warning", f"s.yaml:{n}"] for n in (4, 5, 8)
    ]


def test_pytest_shows_the_warning_even_where_warnings_are_errors(pytester):
    pytester.makefile(".samestep.yaml", s="parallelism: fsdp2\ngpus: 1\nexclude: {trainer: dpo}\n")
    done = pytester.runpytest_inprocess("-Werror::UserWarning")
    done.assert_outcomes(skipped=1)
    done.stdout.fnmatch_lines(["samestep: warning: *s.samestep.yaml:3: this exclusion matches no case*"])


def test_the_shipped_scenarios_have_no_idle_entries():
    warnings = []
    assert load_cases([str(shipped_folder())], warnings.append)
    assert warnings == []


def test_an_empty_description_is_accepted():
    Path("s.yaml").write_text("name:\ndescription:\ntrainer: dpo\n")
    assert [(case.scenario, case.id) for case in load_cases(["s.yaml"])] == [("s", "dpo-single")]


def pairs_that_run(matrix, coverage):
    Path("s.yaml").write_text(json.dumps({"matrix": matrix, "coverage": coverage}))
    possible = [case.settings for case in load_cases(["s.yaml"]) if not case.settings.why_impossible()]
    points = [[(k, getattr(point, k)) for k in matrix if getattr(point, k) in matrix[k]] for point in possible]
    return {pair for point in points for pair in itertools.combinations(point, 2)}


@pytest.mark.parametrize(
    "matrix",
    [
        {"trainer": ["sft", "ppo", "causal_lm"], "load_by": ["path", "instance"], "quantization": ["none", "nf4"]},
        {"trainer": ["ppo", "sft"], "load_by": ["path", "instance"]},
        {"trainer": ["sft", "dpo"], "parallelism": ["single", "device_map", "ddp"], "gpus": [2, 4], "seed": [0, 1]},
    ],
    ids=["loading", "two axes", "implied values"],
)
def test_pairwise_coverage_loses_no_pair(matrix):
    assert pairs_that_run(matrix, "pairwise") == pairs_that_run(matrix, "full")


def test_pairwise_coverage_needs_no_list_of_what_feasibility_depends_on(monkeypatch):
    monkeypatch.setattr(Settings, "why_impossible", lambda s: None if (s.seed + s.steps + s.layers) % 3 == 1 else "no")
    matrix = {"trainer": ["sft", "dpo"], "seed": [0, 1, 2], "steps": [1, 2, 3], "layers": [1, 2]}
    assert pairs_that_run(matrix, "pairwise") == pairs_that_run(matrix, "full")


def test_a_bad_base_is_reported_before_the_head_runs(monkeypatch):
    ran = []
    train_on_paper(monkeypatch, lambda stack, run: ran.append(run))
    made_up = StackProvider.for_trainer

    def for_trainer(provider, trainer, choice, needs=(), *, cuda=False):
        if "trl==99" in choice.packages:
            raise samestep.UsageError("no release matches trl==99")
        return made_up(provider, trainer, choice)

    monkeypatch.setattr(StackProvider, "for_trainer", for_trainer)
    done = CliRunner().invoke(main, ["compare", "--base=trl==99"])
    assert (done.exit_code, "no release matches" in done.stderr, ran) == (2, True, [])


def test_a_missing_module_suggests_installing_the_users_package(monkeypatch):
    missing = Finding("crash", "ModuleNotFoundError: No module named 'mylib'", error_type="ModuleNotFoundError")
    train_on_paper(monkeypatch, lambda stack, run: vars(run).update(outcome=Outcome(missing)))
    assert "--with . for your own" in CliRunner().invoke(main, ["run", "-k", "dpo-ddp"]).stdout


def test_a_killed_fork_server_is_no_finding(tmp_path):
    folder = RunFolder(tmp_path)
    folder.events.write_text(codec.dumps(Event("started", 2**22 + 1, 0.0, rank=0)) + "\n")
    launch = types.SimpleNamespace(name="the fork server", status=lambda: 137, stop=lambda: None, host_pid=int)
    with pytest.raises(samestep.CannotRun, match="the fork server was killed"):
        Supervisor(healthy().job, folder, launch, threading.Event(), ignore).watch(10)


def test_a_library_that_cannot_be_imported_is_no_finding(monkeypatch):
    old = Finding("crash", "ImportError: cannot import name 'log'", "deepspeed/agent.py:9", is_import_error=True)
    train_on_paper(monkeypatch, lambda stack, run: vars(run).update(outcome=Outcome(old)))
    result = samestep.run(parallelism="zero2")
    assert (result.status, result.findings, "--with torch" in result.reason) == ("error", [], True)


@pytest.mark.parametrize(
    ("parallelism", "moves_on", "signatures", "notes"),
    [("ddp", {2}, ["parity:frozen weights"], 0), ("ddp", {1, 2}, [], 0), ("single", {1}, [], 1)],
)
def test_frozen_models_are_watched_in_a_run_that_is_its_own_reference(
    monkeypatch, parallelism, moves_on, signatures, notes
):
    def drift(stack, run):
        for recording in run.recordings:
            recording.intent.reference = "same_ranks"
            recording.moved = {"Net#1:a": 2} if len(run.recordings) in moves_on else {}

    train_on_paper(monkeypatch, drift)
    result = samestep.run(parallelism=parallelism, steps=2)
    assert [finding.signature for finding in result.findings] == signatures
    assert sum("a frozen model moved" in note for note in result.notes) == notes


@pytest.mark.parametrize(
    ("text", "warnings"),
    [
        ("gpus: 4", 1),
        ("matrix: {gpus: [2, 4]}", 1),
        ("include: [{gpus: 4}, {gpus: 4, parallelism: ddp}]", 1),
        ("{gpus: 4, matrix: {parallelism: [single, ddp]}}", 0),
        ("{gpus: 4, command: [python, train.py]}", 0),
    ],
)
def test_several_gpus_without_a_mode_get_a_warning(text, warnings):
    Path("s.yaml").write_text(text)
    assert CliRunner().invoke(main, ["list", "s.yaml"]).stderr.count("s.yaml:1: `gpus` has no effect") == warnings


@pytest.mark.parametrize(
    ("entry", "reader"),
    [
        ("nodes: 2", "parallelism: ddp"),
        ("matrix: {resume_at: [1, 2]}", "checks: [resume]"),
        ("params: {a: 1}", "trainer: own.py:train"),
        ("steps: 5\nrows: 32", None),
    ],
)
def test_a_setting_that_no_case_reads_gets_a_warning(entry, reader):
    Path("own.py").write_text("def train(run): ...")
    for text, warnings in ((entry, 1), (f"{entry}\n{reader}" if reader else "steps: 5\nepochs: 2", 0)):
        Path("s.yaml").write_text(text)
        done = CliRunner().invoke(main, ["list", "s.yaml"])
        assert (done.exit_code, done.stderr.count("has no effect")) == (0, warnings)
