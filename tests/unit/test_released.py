"""What release 0.1.0 offered keeps working. The files in support/released were made with it, at commit 2509abd."""

import json
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from click.testing import CliRunner

from samestep.cli import main
from samestep.records.events import Outcome
from samestep.records.finding import Finding
from samestep.scenario.load import load_cases
from samestep.scenario.vocabulary import DEFAULT_CHECKS
from support.interfaces import RELEASED, describe
from support.runs import train_on_paper


def released(name):
    return json.loads((RELEASED / name).read_text())


def samestep(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_flags_keys_and_case_ids_remain():
    then, now = released("interfaces.json"), describe()
    commands = {key.removeprefix("flags of ") for key in then}
    (checks,) = (entry for entry in then["default settings"] if entry.startswith("checks="))
    then["default settings"].remove(checks)  # further checks may come to be on by default
    assert set(json.loads(checks.removeprefix("checks="))) <= set(DEFAULT_CHECKS)
    assert {flag for flag in now["required flags"] if flag.split()[0] in commands} <= set(then.pop("required flags"))
    assert {key: lost for key, names in then.items() if (lost := set(names) - set(now.get(key, ())))} == {}


@pytest.mark.parametrize(
    ("name", "status", "phrases"),
    [
        ("run.json", 1, ["causal_lm-device_map", "1 failed, 1 passed", "samestep run split.yaml -k causal_lm-device"]),
        ("bisect.json", 0, ["transformers 4.46.2", "first bad release", "4.46.1", "4.46.3"]),
    ],
)
def test_a_released_report_opens_whole(name, status, phrases):
    done = samestep("report", RELEASED / name, "--json=out.json", "--html=out.html", "--markdown=out.md")
    assert done.exit_code == status
    then, now = released(name), json.loads(Path("out.json").read_text())
    assert {key: now.get(key) for key in then} == then
    html = BeautifulSoup(Path("out.html").read_text(), "html.parser").get_text()
    finding = ["div got tensors on cuda:1 and cuda:0", "loss/loss_utils.py:28", "made at transformers/trainer.py:5056"]
    for page in (html, Path("out.md").read_text()):
        assert [phrase for phrase in (*phrases, *finding) if phrase not in page] == []


def key_paths(value, path=""):
    """Every key with the type of its value, less the keys that are data, such as the names of packages."""
    if value is not None:
        yield f"{path}: {'number' if type(value) in (int, float) else type(value).__name__}"
    if isinstance(value, list):
        for item in value:
            yield from key_paths(item, f"{path}[]")
    elif isinstance(value, dict) and not path.endswith((".versions", ".changed", ".modules[]")):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from key_paths(item, f"{path}.{key}")


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("run.json", ["run", "--with=transformers==4.46.3"]),
        ("bisect.json", ["bisect", "--package=transformers", "--good=4.46.1", "--bad=4.46.3"]),
    ],
)
def test_todays_reports_have_every_released_key(index, monkeypatch, name, arguments):
    finding = Finding("placement", "div", "loss.py:28", "a / b", "div", 0, 1, (("cuda:1", "made at loss.py:26"),))

    def fail_when_split(stack, run):
        if run.job.layout.parallelism == "device_map" and stack.packages["transformers"] > "4.46.1":
            vars(run)["outcome"] = Outcome(finding)

    train_on_paper(monkeypatch, fail_when_split)
    for number in (1, 2, 3):
        index.publish("transformers", f"4.46.{number}", f"2026-04-0{number}")
    Path("split.yaml").write_text("trainer: causal_lm\nmatrix: {parallelism: [ddp, device_map]}")
    samestep(*arguments, "split.yaml", "--json=now.json")
    assert set(key_paths(released(name))) - set(key_paths(json.loads(Path("now.json").read_text()))) == set()


def test_the_example_scenario_keeps_its_cases():
    cases = load_cases([str(Path(__file__).parents[2] / "examples/my_trainer.yaml")])
    modes = ("ddp", "fsdp2", "zero2")
    assert [case.id for case in cases] == [f"{name}-{mode}-accum2" for name in ("subclass", "loop") for mode in modes]
