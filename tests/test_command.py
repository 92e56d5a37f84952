"""The command's calls, statuses and reports."""

import json
import shlex
import venv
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


def test_list_defaults_to_the_smoke_scenario(cli):
    done = cli("list")
    assert done.status == 0
    assert {"sft-fsdp2", "dpo-zero2", "ppo-ddp-nf4"} <= set(done.out.split())
    assert [case["id"] for case in done.report["cases"]] == done.out.split()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["bad.yaml"], "bad.yaml:2: parallelism: unknown parallelism 'dpp'; did you mean 'ddp'?"),
        (["missing.yaml"], "missing.yaml: no such file"),
        (["-k", "nothing"], "selects none"),
        (["--case", "dpo-dpp"], "did you mean 'dpo-ddp'"),
        (["--with", "trl=1"], "not a requirement"),
        (["--as-of", "yesterday"], "YYYY-MM-DD"),
        (["--python", "/no/such/python"], "neither a Python interpreter"),
        (["--python", "python3", "--with", "trl"], "cannot be combined"),
        (["--junit", "bad.yaml/report.xml"], "cannot write"),
        (["--shard", "3/2"], "expected I/N"),
        (["-j", "0"], "expected a number from 1"),
        (["--launcher", "slurm"], "Invalid value"),
    ],
)
def test_a_wrong_call_gets_status_2_and_its_cause_on_stderr(cli, tmp_path, arguments, words):
    (tmp_path / "bad.yaml").write_text("trainer: sft\nparallelism: dpp\n")
    done = cli("run", *arguments)
    assert (done.status, done.out) == (2, "")
    assert words in done.err


def test_a_run_that_only_skipped_is_not_green(cli, tmp_path):
    (tmp_path / "s.yaml").write_text("parallelism: fsdp2\ngpus: 1\n")
    done = cli("run", "s.yaml")
    assert done.status == 2
    assert [(case["status"], case["reason"]) for case in done.report["cases"]] == [
        ("skipped", "fsdp2 needs at least 2 GPUs")
    ]


@pytest.mark.parametrize(
    ("arguments", "env", "words"),
    [
        (["--devices", "cuda"], {"CUDA_VISIBLE_DEVICES": ""}, "this machine offers 0"),
        (["--python", "bare"], {}, "lacks torch, transformers"),
        ([], {"SAMESTEP_CACHE": "/dev/null/cache"}, "Set SAMESTEP_CACHE"),
    ],
)
def test_what_cannot_run_gets_status_3(cli, tmp_path, arguments, env, words):
    venv.create(tmp_path / "bare", symlinks=True)
    done = cli("run", "-k", "dpo-ddp", *arguments, env=env)
    assert done.status == 3
    assert done.report["cases"][0]["status"] == "error"
    assert words in done.out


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
    assert exit_status([CaseResult(None, status) for status in statuses]) == expected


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
        CaseResult(case, "failed", [Finding("crash", AWKWARD)], curves=Curves([float("nan")], [1.0])),
        CaseResult(case, "xfailed", reason="known"),
        CaseResult(case, "error", reason="no stack"),
        CaseResult(case, "passed", devices="virtual"),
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


def test_shards_hold_every_case_once(cli):
    shards = [cli("list", "--shard", f"{index}/3").out.split() for index in (1, 2, 3)]
    assert sorted(name for shard in shards for name in shard) == sorted(cli("list").out.split())
    assert max(map(len, shards)) - min(map(len, shards)) <= 1


def test_an_empty_shard_leaves_a_report_to_merge(cli):
    done = cli("run", "-k", "dpo-ddp", "--shard", "2/2")
    assert (done.status, done.report["shard"], done.report["cases"]) == (0, [2, 2], [])


def test_shards_of_different_selections_do_not_merge(cli, tmp_path):
    (tmp_path / "s.yaml").write_text("gpus: 1\nmatrix: {parallelism: [ddp, fsdp1, fsdp2]}\n")
    for index, expression in ((1, "ddp or fsdp1"), (2, "fsdp")):
        cli("run", "s.yaml", "-k", expression, "--shard", f"{index}/2")
        (tmp_path / "report.json").rename(tmp_path / f"{index}.json")
    done = cli("report", "1.json", "2.json")
    assert (done.status, "different selections" in done.err) == (2, True)
