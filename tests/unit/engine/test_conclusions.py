"""A case that has not compared what it had to is never green."""

import dataclasses
import functools
import json
import shlex
from pathlib import Path
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

import samestep
from samestep.checks import registry
from samestep.checks.run import FinishedRun, NothingToCompare
from samestep.cli import main
from samestep.engine import commands
from samestep.engine.jobs import job_for
from samestep.records.events import Outcome
from samestep.records.finding import Finding
from samestep.records.job import RunFolder
from samestep.scenario.load import make_case
from samestep.search.probe import Observation, judge
from support.runs import train_on_paper

WHY = "no run is plainer"


@pytest.fixture(autouse=True)
def on_paper(tmp_path, monkeypatch):
    """Each check of a command passes, unless the test names it in the mapping that this gives."""
    monkeypatch.chdir(tmp_path)
    outcomes = {}

    def check(name):
        if isinstance(outcome := outcomes.get(name, []), Exception):
            raise outcome
        return outcome

    train_on_paper(monkeypatch)
    monkeypatch.setattr(commands, "require_training", lambda *_: [])
    train = samestep.Session.execute

    def execute(session, stack, job, timeout):
        return (
            FinishedRun(job, RunFolder(Path()), [], [])
            if not job.rehearsal.is_short
            else train(session, stack, job, timeout)
        )

    monkeypatch.setattr(samestep.Session, "execute", execute)

    def either(evidence, name, real):
        return real(evidence) if evidence.run.recordings else check(name)

    for name, real in registry._CHECKS.items():
        monkeypatch.setitem(registry._CHECKS, name, functools.partial(either, name=name, real=real))
    return outcomes


def check(*options):
    done = CliRunner().invoke(main, ["check", "--gpus=2", "--json=r.json", "--junit=r.xml", *options, "--", "train"])
    (case,) = json.loads(Path("r.json").read_text())["cases"] if Path("r.json").exists() else [None]
    return done, case


def test_a_command_without_parity_is_inconclusive_everywhere(on_paper):
    on_paper["parity"] = NothingToCompare(WHY)
    done, case = check("--html=r.html", "--markdown=r.md")
    assert (done.exit_code, case["status"], WHY in case["reason"]) == (3, "inconclusive", True)
    assert WHY in done.output.splitlines()[-1]
    assert "--checks placement,engagement,collectives,data" in done.output.splitlines()[-1]
    assert ElementTree.parse("r.xml").find("testsuite").get("errors") == "1"
    assert all("INCONCLUSIVE" in Path(page).read_text() for page in ("r.html", "r.md"))
    assert CliRunner().invoke(main, ["report", "r.json"]).exit_code == 3


def test_under_pytest_it_is_an_error(on_paper, pytester):
    on_paper["parity"] = NothingToCompare(WHY)
    pytester.makefile(".samestep.yaml", own="command: train")
    pytester.runpytest_inprocess().assert_outcomes(errors=1)


@pytest.mark.parametrize(
    ("lacking", "options", "status"),
    [
        ("data", [], "passed"),
        ("data", ["--checks=parity,data"], "inconclusive"),
        ("data", ["--checks=placement,parity,collectives,data"], "inconclusive"),
        ("parity", ["--checks=placement", "--checks", "data"], "passed"),
        ("parity", ["--checks=parity"], "inconclusive"),
        ("fit", ["--gpu-memory=8GiB"], "inconclusive"),
        (None, ["--gpu-memory=8GiB"], "passed"),
    ],
)
def test_each_check_that_is_named_must_apply(on_paper, lacking, options, status):
    on_paper[lacking] = NothingToCompare(WHY)
    done, case = check(*options)
    assert (case["status"], done.exit_code) == (status, 0 if status == "passed" else 3)


@pytest.mark.parametrize(
    ("expected", "lacking", "status"),
    [
        (None, "parity", "failed"),
        ("data:same rows", None, "xfailed"),
        ("data", None, "xfailed"),
        ("data:same rows", "parity", "inconclusive"),
        ("data:lost rows", None, "failed"),
    ],
)
def test_a_known_finding_is_accepted_but_decides_no_other_check(on_paper, expected, lacking, status):
    on_paper.update({"data": [Finding("data", "the same", kind="same rows")], lacking: NothingToCompare(WHY)})
    assert check(*([f"--expect={expected}"] if expected else []))[1]["status"] == status


def test_the_line_that_reruns_a_command_has_all_its_options(on_paper):
    options = "--timeout 60 --checks parity,data --allow-host localhost:80 --expect data"
    assert (
        check("--unconfined", *options.split())[1]["rerun"]
        == f"samestep check --unconfined --gpus 2 {options} -- train"
    )


def test_the_words_that_resume_are_quoted_only_where_they_need_it():
    words = "--from {checkpoint} --name 'a b'"
    assert words in shlex.split(check("--resume", words)[1]["rerun"])


def test_progress_tells_the_first_finding_before_further_runs(on_paper):
    on_paper["placement"] = [Finding("placement", "a mask is on the CPU")]
    assert check()[0].output.count("found so far: placement: a mask is on the CPU") == 1


@pytest.mark.parametrize(("text", "path"), [("no '/no/such'", "/no/such"), ("no 'a <b>c</b>'", None), ("f(x)/2", None)])
def test_only_an_absolute_path_gets_advice(text, path):
    command = job_for(make_case({"command": ["train"]}, Path()), "virtual").command
    advice = commands.advice_on_paths(text, command, has_mounts=True)
    assert advice.endswith(f"--map {path}=LOCAL") if path else not advice


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--checks=parrity", "did you mean 'parity'"),
        ("--checks=,", "expected names"),
        ("--expect=pariti:gradient", "did you mean 'parity'"),
        ("--allow-host=*", "expected a host"),
    ],
)
def test_a_wrong_option_is_named(option, words):
    done, _ = check(option)
    assert (done.exit_code, words in done.output) == (2, True), done.output


def test_a_scenario_cannot_switch_the_sandbox_off():
    with pytest.raises(samestep.UsageError, match="unknown key"):
        samestep.run(command="train", unconfined=True)


def test_a_trainer_without_a_reference_is_inconclusive_but_one_process_is_not(monkeypatch):
    crash = Outcome(Finding("crash", "it needs its peers"))
    train_on_paper(monkeypatch, lambda stack, run: run.job.replay and vars(run).update(outcome=crash))
    assert samestep.run(parallelism="ddp").status == "inconclusive"
    assert samestep.run(parallelism="ddp", checks=["placement"]).status == "passed"
    assert samestep.run().status == "passed"


def test_a_search_has_no_verdict_where_the_check_that_it_follows_did_not_apply():
    seen = Observation({"train": []}, unchecked={"parity": WHY})
    assert [judge("1.0", seen, signature).verdict for signature in (None, "parity:gradient", "placement:div")] == [
        "unknown",
        "unknown",
        "good",
    ]
    assert judge("1.0", dataclasses.replace(seen, unchecked={}), None).verdict == "good"
