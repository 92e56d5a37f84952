"""The stage, the line and the side of a silent finding, on made-up inspections."""

import dataclasses
import json
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from click.testing import CliRunner

from samestep.checks.explain import stages
from samestep.checks.explain.inspected import Difference, Inspected
from samestep.cli import main
from samestep.records.finding import Finding
from samestep.records.inspection import Call, Factor, InspectedStep, ModuleSums, Place
from samestep.search.probe import Observation, judge
from support.runs import change_step, scale, train_on_paper

FINDING = Finding("parity", "it differs", kind="gradient norm", step=1)
LOOP, LIBRARY, OTHER = Place("/home/loop.py:7", "main"), Place("lib/a.py:1", "a"), Place("lib/b.py:2", "b")
MEAN = Factor("mean", None, Place("lib/loss.py:3", "loss"))


def side(ranks=1, factors=(), calls=(), passes=1, outputs=(1, 1), gradients=(1, 1)):
    """`outputs` and `gradients` are the norms at two modules, over all ranks."""
    sums = zip(("first", "last"), outputs, gradients, strict=True)
    modules = {name: ModuleSums(8 // ranks, out**2 / ranks, grad**2 * ranks) for name, out, grad in sums}
    step = InspectedStep(modules, list(factors), [Call("backward", LOOP), *calls], passes)
    return Inspected("a side", [[step]] * ranks)


def where(wrong, ratio, right=None, **facts):
    facts = {"in_loss": False, "in_gradient": ratio != 1, "in_clipping": False, **facts}
    difference = Difference(1, ratio, {"first.weight": ratio, "last.weight": ratio}, tolerance=1e-5, **facts)
    (found,) = stages.between([FINDING], wrong, right or side(), difference)
    return found.stage, found.module, found.location


def scaled(ratio, **keys):
    return side(gradients=(ratio, ratio), **keys)


def test_the_factor_without_a_partner_is_blamed():
    count, half, double = Factor("count", 1 / 80, OTHER), Factor("constant", 0.5, LIBRARY), Factor("constant", 2, OTHER)
    wrong = scaled(0.5, ranks=2, factors=[half, double, count])
    assert where(wrong, 0.5, side(factors=[count])) == ("loss", None, LIBRARY.location)


def test_of_two_lines_that_could_be_to_blame_only_the_users_own_is_named():
    one, other, own = (Factor("constant", 0.5, place) for place in (LIBRARY, OTHER, LOOP))
    assert where(scaled(0.5, factors=[one, other]), 0.5) == ("loss", None, None)
    assert where(scaled(0.5, factors=[one, own]), 0.5) == ("loss", None, LOOP.location)


def test_a_healthy_factor_of_the_same_size_is_not_blamed_for_the_reduction():
    wrong = side(2, [Factor("constant", 2, OTHER)], [Call("sums over ranks", LIBRARY)])
    assert where(wrong, 2) == ("reduction", None, LIBRARY.location)


def test_a_wrong_count_is_blamed_where_it_was_made():
    wrong = scaled(0.9, factors=[Factor("count", 1 / 100, OTHER, LIBRARY)])
    assert where(wrong, 0.9, side(factors=[Factor("constant", 1 / 90, None)]))[::2] == ("loss", LIBRARY.location)


def test_a_count_that_is_a_python_number_is_blamed_where_it_divides():
    wrong, right = (
        scaled(0.9, factors=[Factor("constant", 1 / 100, OTHER)]),
        side(factors=[Factor("constant", 1 / 90, None)]),
    )
    assert where(wrong, 0.9, right) == ("loss", None, OTHER.location)


def test_a_right_count_is_not_blamed_for_a_missing_world_size():
    count = Factor("count", 1 / 80, OTHER, LIBRARY)
    assert where(scaled(0.5, ranks=2, factors=[count]), 0.5, side(factors=[count])) == ("loss", None, None)


@pytest.mark.parametrize(("ranks", "line"), [(1, LOOP), (2, MEAN.place)])
def test_a_missing_division(ranks, line):
    wrong = scaled(4 * ranks, ranks=ranks, factors=[MEAN], passes=4)
    assert where(wrong, 4 * ranks, side(factors=[MEAN])) == ("loss", None, line.location)


def test_the_first_module_of_each_pass_is_named():
    assert where(side(outputs=(1.1, 1.2), gradients=(1.3, 1.3)), 1.01) == ("forward", "first", None)
    assert where(side(gradients=(1.1, 1)), 1.01) == ("backward", "first", None)


def test_a_hook_is_blamed_but_a_librarys_average_is_not():
    assert where(side(2, calls=[Call("scales in backward", LOOP, 0.5)]), 0.5) == ("backward", "last", LOOP.location)
    assert where(side(2, calls=[Call("scales in backward", LIBRARY, 0.5)]), 0.5) == ("reduction", None, None)


def test_clipping_on_one_side_only():
    right = side(calls=[Call("clips", LIBRARY)])
    assert where(side(), 1, right, in_clipping=True) == ("clipping", None, LIBRARY.location)
    assert where(side(), 1) == ("optimizer", None, None)


def test_a_side_that_could_not_be_inspected_gets_a_stage_and_no_line():
    assert where(Inspected("a side"), 2, in_loss=True) == ("loss", None, None)


def test_a_probe_keeps_its_other_findings():
    logged, crash = Finding("metrics", "a number is off", kind="x"), Finding("crash", "it died", kind="ValueError")
    probe = judge("1", Observation({"case": [logged]}), "parity:loss")
    assert (probe.verdict, probe.others, probe.story) == ("good", (logged,), "also metrics: a number is off")
    assert judge("1", Observation({"case": [crash]}), "parity:loss").verdict == "unknown"


def doubled(is_wrong):
    """Doubles the loss and the gradient of the runs for which `is_wrong(release of trl, job)` holds."""

    def alter(stack, run):
        job = run.job.training
        if job.task == "train" and is_wrong(stack.packages["trl"], job):
            scale(run, "applied_gradient", 1, 2)
            for rank in range(job.ranks):
                change_step(run, rank, 1, loss=8.0)
        run.intent.reference = "micro_batches" if job.trainer == "orpo" else "full_batch"
        for recording in run.recordings if run.job.inspection else ():
            recording.inspection = [dataclasses.replace(side(job.ranks, [MEAN]).ranks[0][0], backward_passes=2)]

    return alter


@pytest.fixture
def samestep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(is_wrong, scenario, command, *options):
        train_on_paper(monkeypatch, doubled(is_wrong))
        Path("s.yaml").write_text(scenario)
        done = CliRunner().invoke(main, [command, "s.yaml", "--json=r.json", *options], catch_exceptions=False)
        return done, Path("r.json").exists() and json.loads(Path("r.json").read_text())

    return call


def test_a_reference_that_has_the_bug_is_the_wrong_side(samestep):
    done, report = samestep(
        lambda _, job: job.grad_accum > 1, "trainer: orpo\nparallelism: ddp", "run", "--html=r.html"
    )
    finding = report["cases"][0]["findings"][0]
    assert (done.exit_code, finding["side"], finding["stage"]) == (1, "reference", "loss")
    assert finding["message"].startswith("in the reference run") and "too large" in finding["message"]
    assert done.output.count("wrong   the reference") == 1 and "next    samestep explain s.yaml" in done.output
    page = BeautifulSoup(Path("r.html").read_text(), "html.parser")
    assert [stage.text for stage in page.select(".stages .parts")] == ["✕ loss"]
    assert (len(page.select(".factors")), len(page.select(".bars span"))) == (2, 4)


@pytest.mark.parametrize(("wrong", "status", "side"), [("1", 0, "base"), ("2", 1, "head")])
def test_compare_tells_a_fix_from_a_regression(samestep, wrong, status, side):
    done, report = samestep(
        lambda trl, _: trl == wrong, "parallelism: ddp", "compare", "--base=trl==1", "--head=trl==2"
    )
    assert (done.exit_code, report["cases"][0]["findings"][0]["side"]) == (status, side)
    assert ("this release fixes it" in done.output) == (side == "base")


def test_a_change_that_no_third_run_settles_fails(samestep):
    done, report = samestep(lambda trl, _: trl == "1", "trainer: reward", "compare", "--base=trl==1", "--head=trl==2")
    assert (done.exit_code, report["cases"][0]["findings"][0]["side"]) == (1, "unknown")


@pytest.fixture
def releases(index):
    for number in range(2, 10):
        index.publish("trl", f"0.{number}", f"2026-03-{number:02}")


def test_bisect_calls_the_release_that_fixes_the_numbers_good(samestep, releases):
    options = ("--numbers", "--package=trl", "--good=0.2", "--bad=0.9")
    done, report = samestep(lambda trl, _: trl < "0.6", "parallelism: ddp", "bisect", *options)
    assert (report["is_fix"], report["last_good"], report["first_bad"]) == (True, "0.6", "0.5")
    assert "trl 0.6 is the first good release" in done.output and "This release fixes it" in done.output


def test_explain_finds_the_settings_and_the_release(samestep, releases):
    scenario = "trainer: kto\nparallelism: fsdp2\ngrad_accum: 4\nadapter: lora\nstack: {packages: [trl==0.9]}"
    done, report = samestep(
        lambda trl, job: trl >= "0.4" and job.grad_accum > 1 and job.trainer == "kto", scenario, "explain"
    )
    assert (done.exit_code, report["needs"], report["first_bad"]) == (0, {"grad_accum": 2, "trainer": "kto"}, "0.4")
    assert report["script"] is None and "no script for the kto trainer" in report["notes"][0]
    assert "grad_accum: 2" in Path("explanation/report.md").read_text()


def test_explain_replaces_no_file_of_the_users_and_needs_a_finding(samestep):
    done, _ = samestep(lambda *_: False, "trainer: sft", "explain")
    assert (done.exit_code, "nothing to explain" in done.output) == (2, True)
    Path("report.md").write_text("mine")
    done, _ = samestep(lambda *_: True, "trainer: sft", "explain", "--output=.")
    assert (done.exit_code, Path("report.md").read_text()) == (2, "mine")


def test_explain_does_not_take_a_file_of_the_users_for_its_marker(samestep):
    files = [Path("explanation.json"), Path("reproduce.py")]
    for file in files:
        file.write_text("mine")
    done, _ = samestep(lambda *_: True, "trainer: sft", "explain", "--output=.")
    assert (done.exit_code, [file.read_text() for file in files]) == (2, ["mine", "mine"])
