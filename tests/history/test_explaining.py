"""The side of a finding on real releases, and the scripts that `samestep explain` writes for real bugs."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.long


@pytest.fixture
def scenario(tmp_path):
    def write(text):
        (tmp_path / "s.yaml").write_text(text)
        return "s.yaml"

    return write


def test_a_healthy_run_is_not_blamed_for_its_references_bug(cli, scenario):
    done = cli("run", scenario("trainer: orpo\nparallelism: ddp\nsteps: 1"), "--with=trl==0.17.0")
    print(done.out)
    finding = done.report["cases"][0]["findings"][0]
    assert (finding["side"], finding["stage"]) == ("reference", "loss")
    assert "too large by a constant factor of 2, which is the accumulation" in finding["message"]


def test_an_upgrade_that_fixes_a_bug_is_no_regression(cli, scenario):
    sft = scenario("trainer: sft\nparallelism: ddp\nsteps: 1")
    done = cli("compare", sft, "--base=trl==0.17.0", "--base=transformers==4.51.3")
    print(done.out)
    assert (done.status, done.report["cases"][0]["findings"][0]["side"]) == (0, "base")
    assert "this release fixes it" in done.out


def test_bisect_calls_the_fix_good(cli, scenario):
    ends = ("--package=transformers", "--good=5.9.0", "--bad=5.10.1")
    done = cli("bisect", scenario("trainer: causal_lm\nsteps: 1"), "--numbers", *ends)
    print(done.out)
    assert (done.status, done.report["is_fix"], done.report["finding"]["side"]) == (0, True, "base")
    assert "This release fixes it" in done.out


@pytest.mark.parametrize(
    ("settings", "pins"),
    [
        ("trainer: causal_lm", ["--with=transformers==4.46.3"]),
        ("trainer: dpo", []),
        ("trainer: sft\nmodel: gpt2\ntie_embeddings: false\nadapter: lora\ngpus: 3\nlayers: 3", []),
    ],
    ids=["old-trainer", "with-a-reference", "lora-on-three-gpus"],
)
def test_the_script_splits_the_model_as_the_case_did(cli, scenario, settings, pins):
    done = cli("explain", scenario(f"{settings}\nparallelism: device_map"), *pins, "--budget=1", "--output=bug")
    print(done.out)
    assert (done.status, done.report["script_shows_it"]) == (0, True)
    assert done.out.count("  shows   placement") == 1


@pytest.mark.parametrize(
    ("call", "budget", "needs", "first_bad"),
    [
        ("regressions/b02-loss-times-accumulation -k 4.47.0", 600, {"grad_accum"}, "4.47.0"),
        ("regressions/b04-offload-drops-gradients -k 0.18.4", 30, {"grad_accum", "parallelism"}, None),
        ("upstream -k grpo-single", 15, {"trainer"}, None),
    ],
    ids=["b02", "b04", "resumed-grpo"],
)
def test_explain_writes_a_short_script_that_shows_the_bug(cli, call, budget, needs, first_bad):
    done = cli("explain", *call.split(), f"--budget={budget}", "--output=bug")
    print(done.out)
    script = Path(done.report["script"]).read_text()
    assert (done.status, done.report["script_shows_it"]) == (0, True)
    assert len(script.splitlines()) < 60 and "samestep" not in script
    assert done.report["needs"].keys() >= needs if first_bad else done.report["needs"].keys() <= needs
    assert first_bad in (None, done.report["first_bad"])
    assert script in Path(done.report["draft"]).read_text()
