"""What `nightly` and a resumed search conclude, on made-up stacks and runs."""

import json
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from samestep.cli import main
from samestep.records.events import Outcome
from samestep.records.finding import Finding
from support.runs import change_step, train_on_paper

NIGHTLY = ["nightly", "s.yaml", "--base=trl==1.1", "--head=trl==1.4", "--json=r.json"]


@pytest.fixture(autouse=True)
def releases(index, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("s.yaml").write_text("parallelism: ddp\n")
    for minor in range(1, 5):
        index.publish("trl", f"1.{minor}", f"2026-04-0{minor}")
    for name in ("transformers", "accelerate", "peft", "datasets", "deepspeed", "bitsandbytes"):
        index.publish(name, "1.0", "2026-03-01")


def samestep(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def crashing(monkeypatch, kinds):
    """On each release of trl in `kinds`, runs crash with that kind."""

    def alter(stack, run):
        if kind := kinds.get(stack.packages["trl"]):
            vars(run)["outcome"] = Outcome(Finding("crash", "it broke", kind=kind))

    train_on_paper(monkeypatch, alter)


def test_a_nightly_with_a_base_fails_and_traces_numbers_that_moved(monkeypatch):
    def move_loss(stack, run):
        for rank in range(run.job.layout.world_size * (stack.packages["trl"] >= "1.3")):
            change_step(run, rank, 2, loss=5.0)

    train_on_paper(monkeypatch, move_loss)
    assert samestep("compare", *NIGHTLY[1:]).exit_code == 1
    done = samestep(*NIGHTLY)
    report = json.loads(Path("r.json").read_text())
    assert (done.exit_code, "--numbers" in done.stdout) == (1, True)
    assert [culprit["conclusion"] for culprit in report["culprits"]] == ["trl 1.3 is the first bad release"]
    assert samestep(*shlex.split(report["cases"][0]["rerun"])[1:]).exit_code == 1


@pytest.mark.parametrize(
    ("other", "conclusion"), [("1.1", "A failure that may or may not be new"), ("1.2", "trl 1.4 is the first bad")]
)
def test_a_nightly_does_not_take_a_longer_signature_for_its_own(monkeypatch, other, conclusion):
    crashing(monkeypatch, {other: "KeyError of another kind", "1.4": "KeyError"})
    samestep(*NIGHTLY)
    (culprit,) = json.loads(Path("r.json").read_text())["culprits"]
    assert culprit["conclusion"].startswith(conclusion)


def test_report_keeps_and_shows_a_nightlys_culprits(monkeypatch):
    crashing(monkeypatch, {"1.3": "KeyError", "1.4": "KeyError"})
    samestep(*NIGHTLY, "--html=own.html")
    done = samestep("report", "r.json", "--json=out.json", "--html=out.html", "--markdown=out.md")
    then, now = (json.loads(Path(name).read_text())["culprits"] for name in ("r.json", "out.json"))
    assert now == then
    for text in (done.stdout, *(Path(name).read_text() for name in ("own.html", "out.html", "out.md"))):
        assert "trl 1.3 is the first bad release" in text


@pytest.mark.parametrize("change", [[], ["--devices=virtual"], ["--launcher=torchrun"]], ids=str)
def test_a_bisect_resumes_only_with_the_same_devices_and_launcher(monkeypatch, change):
    def interrupt(stack, run):
        if stack.packages["trl"] == "1.4":
            raise KeyboardInterrupt

    bisect = ["bisect", "s.yaml", "--package=trl", "--good=1.1", "--bad=1.4"]
    train_on_paper(monkeypatch, interrupt)
    assert samestep(*bisect).exit_code == 130
    assert ("resuming after 1 probes" in samestep(*bisect, *change).stdout) == (not change)


def test_a_bisect_of_a_trainer_of_the_users_starts_afresh(monkeypatch):
    def interrupt(stack, run):
        if stack.packages["trl"] == "1.4":
            raise KeyboardInterrupt

    Path("own.py").write_text("def train(run): ...")
    Path("s.yaml").write_text("trainer: own.py:train")
    bisect = ["bisect", "s.yaml", "--package=trl", "--good=1.1", "--bad=1.4"]
    train_on_paper(monkeypatch, interrupt)
    assert samestep(*bisect).exit_code == 130
    again = samestep(*bisect).stdout
    assert "probing 1.1" in again and "resuming" not in again
