"""`samestep report`: reading, merging and the exit status."""

import json
import types
from pathlib import Path

import pytest
from click.testing import CliRunner

from samestep.cli import main


@pytest.fixture
def merge(tmp_path, monkeypatch):
    """Runs the command on reports, or on the bytes of files, which are named 1.json, 2.json and so on."""
    monkeypatch.chdir(tmp_path)

    def run(*reports):
        names = [f"{number}.json" for number in range(1, len(reports) + 1)]
        for name, report in zip(names, reports, strict=True):
            Path(name).write_bytes(report if isinstance(report, bytes) else json.dumps(report).encode())
        outputs = {"json": Path("out.json"), "html": Path("out.html"), "markdown": Path("out.md")}
        options = [f"--{kind}={file}" for kind, file in outputs.items()]
        done = CliRunner().invoke(main, ["report", *names, *options], catch_exceptions=False)
        written = {kind: file.read_text("utf-8") if file.exists() else None for kind, file in outputs.items()}
        return types.SimpleNamespace(status=done.exit_code, out=done.stdout, err=done.stderr, **written)

    return run


@pytest.fixture
def shards(made):
    modes = ("single", "ddp", "zero3")
    return [made.run(made.case("sft", mode), shard=[index, 3], selected=1) for index, mode in enumerate(modes, 1)]


def test_shards_merge_in_their_own_order(merge, shards):
    done = merge(*reversed(shards))
    assert (done.status, done.out) == (0, "3 passed (3 cases on virtual GPUs, merged from 3 shards)\n")
    assert json.loads(done.json)["cases"] == [shard["cases"][0] for shard in shards]


def test_a_missing_shard_is_red_everywhere_until_it_arrives(merge, shards):
    done = merge(shards[0], shards[2])
    assert done.status == 3
    for text in (done.out, done.html, done.markdown):
        assert "Shard 2 of 3 is missing." in text
        assert "Incomplete: 2 passed" in text
    partial = json.loads(done.json)
    assert merge(partial).status == 3
    assert merge(partial, shards[1]).status == 0


def test_one_shard_alone_is_not_the_whole_run(merge, shards):
    done = merge(shards[0])
    assert done.status == 3
    assert "Shards 2, 3 of 3 are missing." in done.out


def test_an_interrupted_shard_is_red(merge, shards):
    done = merge(shards[0] | {"selected": 4}, *shards[1:])
    assert done.status == merge(json.loads(done.json)).status == 3
    for text in (done.out, done.html, done.markdown):
        assert "3 of 6 cases did not finish" in text


def test_a_shard_may_be_empty(merge, made):
    assert merge(made.run(made.case(), shard=[1, 2]), made.run(shard=[2, 2], selected=0)).status == 0


def test_findings_outrank_a_missing_shard(merge, made):
    done = merge(made.run(made.case(status="failed"), shard=[1, 2]))
    assert done.status == 1
    assert done.out.startswith("FAILED sft-ddp  placement: div got tensors")


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"shard": [1, 3]}, "shard 1/3 is given twice: in 1.json and in 2.json"),
        ({"shard": [2, 4]}, "1.json has shard 1/3 and 2.json has shard 2/4"),
        ({"shard": [2, 3]}, "case sft-single is given twice: in 1.json and in 2.json"),
        ({"failures": []}, "2.json: only reports of run and compare can be merged"),
    ],
)
def test_reports_that_do_not_belong_together_are_refused(merge, shards, change, error):
    done = merge(shards[0], shards[0] | change)
    assert (done.status, done.json) == (2, None)
    assert error in done.err


def test_whole_runs_merge_unless_they_are_the_same(merge, made):
    run = made.run(made.case())
    assert merge(run, made.run(made.case(devices="cuda"))).out.startswith("2 passed")
    assert merge(run, run).status == 2


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [
        (["passed", "xfailed", "skipped"], 0),
        (["passed", "xpassed"], 1),
        (["error", "failed"], 1),
        (["passed", "error"], 3),
        (["skipped", "skipped"], 2),
    ],
)
def test_the_status_is_that_of_the_whole_run(merge, made, statuses, expected):
    cases = [made.case(status=status, id=f"case-{number}") for number, status in enumerate(statuses)]
    shards = [made.run(case, shard=[index, len(cases)]) for index, case in enumerate(cases, 1)]
    assert merge(*shards).status == expected


def test_a_misconfigured_case_is_a_wrong_scenario(merge, made):
    assert merge(made.run(made.case(status="error", misconfigured=True))).status == 2


def test_other_reports_are_rendered_alone(merge, made):
    found = {"file": "explored-1.yaml", "finding": made.bisect()["finding"]}
    for report, status, words in [
        (made.bisect(), 0, "is the first bad release"),
        (made.scan(), 1, "2 of 5 releases"),
        (made.scan({"1.0": "good"}, requirement=None), 0, "None of 1 release"),
        (made.report(probes=made.probes({"": "unknown"})), 3, "The verdict is unknown"),
        (made.run(made.case(status="failed"), failures=[found]), 1, "1 failed"),
    ]:
        done = merge(report)
        assert (done.status, json.loads(done.json)) == (status, report)
        assert all(words in text for text in (done.out, done.html, done.markdown))
    assert "explored-1.yaml" in done.html
    assert "explored-1.yaml" in done.markdown


def test_nan_written_by_another_tool_is_read_as_null(merge, made):
    done = merge({"schema": 1, "cases": [made.case(curves={"loss": [1.0, float("nan")]})]})
    assert json.loads(done.json)["cases"][0]["curves"]["loss"] == [1.0, None]
    assert "not finite at step 2" in done.html


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_files_saved_on_windows_are_read(merge, made, encoding):
    done = merge(json.dumps(made.run(made.case(id="größe")), ensure_ascii=False).encode(encoding))
    assert (done.status, json.loads(done.json)["cases"][0]["id"]) == (0, "größe")


@pytest.mark.parametrize(
    ("content", "error"),
    [
        (b"", "1.json:1:1: not JSON: the file is empty"),
        (b'{"schema": 1,\n "cases": [', "1.json:2:12: not JSON"),
        (b'{"schema": "\xe9"}', "1.json: not JSON: 'utf-8' codec"),
        pytest.param(b"[" * 100_000, "not JSON", id="deep"),
        ([], '1.json: not a samestep report: it has no "schema" key'),
        ({"schema": 2, "cases": []}, "1.json: it has schema 2"),
        ({"schema": 1, "findings": []}, "1.json: not a report of run,"),
        ({"schema": 1, "cases": [{"id": "a", "status": "ok", "findings": []}]}, "1.json: cases[0].status: Input"),
        ({"schema": 1, "cases": [], "shard": [3, 2]}, "1.json: there is no shard 3 of 2"),
    ],
)
def test_a_faulty_file_is_named_with_its_fault(merge, content, error):
    done = merge(content)
    assert (done.status, done.out, done.html) == (2, "", None)
    assert error in done.err


def test_a_missing_file_is_a_wrong_call(cli):
    done = cli("report", "shard-*.json")
    assert (done.status, done.err) == (2, "error: cannot read shard-*.json: No such file or directory\n")
