"""Results, as exit statuses and in the terminal, JUnit and JSON."""

import json
import shlex
from xml.etree import ElementTree

import pytest

from samestep.checks.run import Curves
from samestep.engine.options import Options, stack_choice
from samestep.engine.results import CaseResult, exit_status
from samestep.records.finding import Finding
from samestep.report.json_report import cases_json
from samestep.report.junit import junit_xml
from samestep.report.terminal import Terminal
from samestep.report.text import rerun_command
from samestep.scenario.load import load_cases, make_case
from samestep.scenario.selection import select


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [
        (["passed", "xfailed", "skipped"], 0),
        (["passed", "xpassed"], 1),
        (["error", "failed"], 1),
        (["passed", "error"], 3),
        (["skipped"], 2),
    ],
)
def test_exit_status(statuses, expected):
    assert exit_status([CaseResult(None, status=status) for status in statuses]) == expected


def test_a_rerun_command_selects_its_case_alone():
    cases = load_cases(["full"])
    options = Options(stack_choice(["trl<0.16"], "2025-03-01", None), launcher="torchrun")
    for case in cases:
        _, _, file, option, value, *rest = shlex.split(rerun_command(case, cases, options))
        assert (select(cases, value) if option == "-k" else select(cases, ids=[value])) == [case]
    assert file.endswith("full.yaml")
    assert rest == ["--with", "trl<0.16", "--as-of", "2025-03-01", "--launcher", "torchrun"]


AWKWARD = "[bold]<b>&\x1b[2J\x00 :smile:"


@pytest.fixture
def results(tmp_path):
    case = make_case({}, tmp_path)
    return [
        CaseResult(case, status="failed", findings=[Finding("crash", AWKWARD)], curves=Curves([float("nan")], [1.0])),
        CaseResult(case, status="xfailed", reason="known"),
        CaseResult(case, status="error", reason="no stack"),
        CaseResult(case, status="passed", devices="virtual"),
    ]


def test_messages_stay_text_in_the_terminal(results, capsys):
    Terminal(len(results)).summary(results, lambda case: None)
    printed = capsys.readouterr().out
    assert "FAILED sft-single  crash: [bold]<b>&?[2J? :smile:" in printed
    assert "1 failed, 1 error, 1 xfailed, 1 passed on virtual devices" in printed


def test_junit_is_well_formed_whatever_a_message_holds(results):
    suite = ElementTree.fromstring(junit_xml(results, lambda case: "samestep run again"))[0]
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["4", "1", "1", "1"]
    failure = suite.find("testcase/failure")
    assert failure.get("message") == "crash: [bold]<b>&?[2J? :smile:"
    assert "samestep run again" in failure.text


def test_json_is_strict_json(results):
    report = json.loads(cases_json(results), parse_constant=pytest.fail)
    assert report["schema"] == 1
    assert report["cases"][0]["curves"]["loss"] == [None]
    assert report["cases"][0]["findings"][0]["message"] == AWKWARD
