"""Every kind of report says which checks applied, which did not and why, and what samestep altered."""

import json
from xml.etree import ElementTree

import pytest
from bs4 import BeautifulSoup

import samestep
from samestep.report.html import html_page
from samestep.report.json_report import cases_json
from samestep.report.junit import junit_xml
from samestep.report.markdown import markdown_page
from samestep.report.terminal import Terminal
from support.runs import train_on_paper

CHANGE = "The dropout is off."
REASON = "it knows the losses of causal_lm, sft, dpo"


@pytest.fixture(autouse=True)
def trained(monkeypatch):
    train_on_paper(monkeypatch, changed=[CHANGE])


@pytest.fixture
def result():
    return samestep.run(trainer="kto", parallelism="ddp", checks=["placement", "parity", "oracle"])


def in_terminal(result, capsys):
    Terminal(1).summary([result], lambda case: None)
    return capsys.readouterr().out


def test_json(result):
    (case,) = json.loads(cases_json([result]))["cases"]
    assert (case["status"], case["checked"]) == ("passed", ["placement", "parity"])
    assert (case["not_checked"], case["changed"]) == ({"oracle": REASON}, [CHANGE])


def test_junit(result):
    properties = ElementTree.fromstring(junit_xml([result], lambda case: None)).iter("property")
    expected = {("checked", "placement, parity"), ("not_checked", f"oracle: {REASON}"), ("changed", CHANGE)}
    assert expected <= {(each.get("name"), each.get("value")) for each in properties}


def test_html(result):
    text = BeautifulSoup(html_page(json.loads(cases_json([result]))), "html.parser").get_text(" ", strip=True)
    for line in ("checked placement, parity", f"oracle was not checked: {REASON}", f"changed {CHANGE}"):
        assert line in " ".join(text.split())


def test_markdown(result):
    page = markdown_page(json.loads(cases_json([result])))
    for line in ("checked `placement, parity`", f"`oracle was not checked: {REASON}`", f"changed `{CHANGE}`"):
        assert line in page


def test_the_terminal_names_a_check_that_was_asked_for_and_did_not_apply(result, capsys):
    assert f"oracle was not checked: {REASON}" in in_terminal(result, capsys)


def test_one_process_is_not_said_to_have_been_compared(capsys):
    by_default = samestep.run()
    assert {"parity", "collectives"} <= by_default.not_checked.keys() - set(by_default.checked)
    assert "parity was not checked" in in_terminal(samestep.run(checks=["placement", "parity"]), capsys)


def test_a_case_that_did_not_run_checked_nothing():
    result = samestep.run(parallelism="fsdp2", gpus=1, checks=["parity"])
    assert (result.status, result.checked, result.not_checked) == ("skipped", [], {"parity": "the case did not run"})
