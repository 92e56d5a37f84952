"""The names that `samestep` exports, on made-up stacks and runs."""

import datetime
import subprocess
import sys

import pytest

import samestep
from samestep.scenario.load import make_case
from support.runs import change_step, train_on_paper


@pytest.fixture(autouse=True)
def trained(monkeypatch):
    """trl 2.0 has another loss in every mode, and trl 3.0 only on several ranks."""

    def alter(stack, run):
        if stack.packages["trl"] == "2.0" or (stack.packages["trl"] == "3.0" and run.job.layout.world_size > 1):
            for rank in range(run.job.layout.world_size):
                change_step(run, rank, 2, loss=5.0)

    train_on_paper(monkeypatch, alter)


def test_every_exported_name_exists_and_is_documented():
    assert [name for name in samestep.__all__ if not getattr(samestep, name).__doc__] == []
    assert set(samestep.__all__) <= set(dir(samestep))
    assert not hasattr(samestep, "Engine")


def test_importing_the_package_loads_nothing_else():
    probe = "import sys, samestep; print(*(name for name in sys.modules if name.startswith('samestep')))"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True).split() == ["samestep"]


def test_run_returns_a_failure_and_prints_nothing(capsys):
    result = samestep.run(parallelism="ddp", options=samestep.Options.parse(["trl==3.0"]))
    assert isinstance(result, samestep.CaseResult)
    assert (result.status, result.as_expected, result.versions["trl"]) == ("failed", False, "3.0")
    assert [(finding.signature, finding.step) for finding in result.findings] == [("parity:loss", 2)]
    assert capsys.readouterr() == ("", "")


def test_a_wrong_setting_raises_with_the_nearest_name():
    with pytest.raises(samestep.UsageError, match="did you mean 'zero3'"):
        samestep.run(parallelism="zeor3")


def test_what_the_machine_cannot_run_is_a_result():
    result = samestep.run(options=samestep.Options.parse(devices="cuda"))
    assert (result.status, result.findings, result.checked) == ("error", [], [])
    assert "this machine offers 0" in result.reason


@pytest.mark.parametrize(("head", "signatures"), [("1.5", []), ("2.0", ["parity:changed loss"])])
def test_compare_holds_the_head_to_the_base(head, signatures):
    result = samestep.compare(base="trl==1.1", head=[f"trl=={head}"])
    assert [finding.signature for finding in result.findings] == signatures
    assert (result.status, "parity" in result.checked) == ("failed" if signatures else "passed", True)
    assert result.comparison.changed_packages == {"trl": ("1.1", head)}


@pytest.mark.parametrize(
    ("sides", "words"), [({}, "nothing to compare"), ({"base": "trl==1.1", "head": "TRL==1.1"}, "the same stack")]
)
def test_compare_needs_two_stacks(sides, words):
    with pytest.raises(samestep.UsageError, match=words):
        samestep.compare(**sides)


@pytest.fixture
def releases(index):
    for day, version in enumerate(["1.1", "1.5", "2.0", "3.0", "4.0"], 1):
        index.publish("trl", version, f"2026-04-{day:02}")


@pytest.mark.parametrize(
    ("arguments", "good", "bad"),
    [
        ({"good": "1.1", "bad": "3.0"}, "2.0", "3.0"),
        ({"good": "4.0", "bad": "3.0"}, "4.0", "3.0"),
        ({"good": "1.1", "bad": "2.0", "numbers": True}, "1.5", "2.0"),
    ],
    ids=["a bug", "its fix", "moved numbers"],
)
def test_bisect_returns_the_boundary(releases, arguments, good, bad):
    result = samestep.bisect(package="trl", parallelism="ddp", **arguments)
    assert isinstance(result, samestep.Bisection)
    assert (result.boundary.good.version, result.boundary.bad.version) == (good, bad)
    assert result.boundary.bad.finding.signature == ("parity:changed loss" if "numbers" in arguments else "parity:loss")


def test_bisect_raises_if_its_ends_agree(releases):
    with pytest.raises(samestep.UsageError, match="both ends are good"):
        samestep.bisect(package="trl", good="1.1", bad="1.5")


@pytest.mark.parametrize("jobs", [1, 3])
def test_a_session_returns_results_in_the_order_of_its_cases(tmp_path, jobs):
    cases = [make_case({"parallelism": mode}, tmp_path) for mode in ("ddp", "single", "fsdp2")]
    told = {}
    with samestep.Session(samestep.Options.parse("trl==3.0")) as session:
        results = session.run_cases(cases, jobs=jobs, on_result=told.__setitem__)
        assert session.run(parallelism="zero2").status == "failed"
    assert [result.status for result in results] == ["failed", "passed", "failed"]
    assert told == dict(enumerate(results))


def test_options_are_parsed_as_the_command_parses_them():
    options = samestep.Options.parse(["TRL == 0.16.0"], "2025-03-01", devices="virtual", use_stored=False)
    assert (options.stack.packages, options.stack.as_of) == (("trl==0.16.0",), datetime.date(2025, 3, 1))
    assert (options.devices, options.launcher, options.use_stored) == ("virtual", "warm", False)
    assert samestep.Options.parse() == samestep.Options()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"packages": ["trl=1"]}, "not a requirement"),
        ({"as_of": "yesterday"}, "YYYY-MM-DD"),
        ({"python": "/no/such/python"}, "neither a Python interpreter"),
        ({"python": sys.executable, "packages": ["trl"]}, "cannot be combined"),
        ({"devices": "virtal"}, "did you mean 'virtual'"),
        ({"launcher": "slurm"}, "unknown launcher"),
    ],
)
def test_wrong_options_are_refused(arguments, words):
    with pytest.raises(samestep.UsageError, match=words):
        samestep.Options.parse(**arguments)


@pytest.mark.parametrize(("settings", "notes"), [({"gpus": 4}, 1), ({}, 0), ({"gpus": 4, "parallelism": "ddp"}, 0)])
def test_several_gpus_without_a_mode_get_a_note(settings, notes):
    assert sum("`gpus` has no effect" in note for note in samestep.run(**settings).notes) == notes
