"""Each rule of `oracle`, and of reloading an exported model, on made-up runs in which it holds and fails."""

import dataclasses
import math

import numpy
import pytest

from samestep.records.events import Outcome
from samestep.records.finding import Finding
from samestep.records.intent import LOGITS_FILE
from samestep.records.job import RunFolder
from support.runs import A, change_step, healthy, scale, verdicts_of

CRASH = Finding("crash", "KeyError: 'weight'", kind="KeyError")


def found(verdicts):
    return [(finding.signature, finding.step) for finding in verdicts.findings]


def crashed(run, **facts):
    return dataclasses.replace(run, outcome=Outcome(CRASH, **facts))


def test_the_oracle_takes_the_first_steps_rows_in_one_process_and_fp32():
    asked, run = [], healthy(parallelism="zero2", precision="bf16", grad_accum=2)
    verdicts = verdicts_of(["oracle"], run, lambda other: asked.append(other.job.training))
    assert (verdicts.findings, verdicts.checked) == ([], ["oracle"])
    assert [(job.task, job.ranks, job.precision) for job in asked] == [("textbook", 1, "fp32")]
    assert asked[0].task_input["rows"] == [[row] for row in range(4, 20)]


@pytest.mark.parametrize(
    ("alter", "expected"),
    [
        (lambda run: change_step(run, 0, 1, loss=4.001), [("oracle:loss", 1)]),
        (lambda run: scale(run, "applied_gradient", 1, 1.001), [("oracle:gradient norm", 1)]),
        (lambda run: scale(run, "applied_gradient", 1, -1, [A]), [("oracle:gradient", 1)]),
        (lambda run: scale(run, "weights", 0, 1.001), [("oracle:starting value", 0)]),
        (lambda run: change_step(run, 0, 2, loss=math.nan), [("oracle:not finite", 2)]),
        (lambda run: change_step(run, 0, 1, loss=4.00001), []),
        (lambda run: change_step(run, 0, 2, loss=5.0), []),
    ],
)
def test_the_oracle_holds_the_first_step_to_the_textbook(alter, expected):
    alter(run := healthy())
    assert found(verdicts_of(["oracle"], run)) == expected


@pytest.mark.parametrize(("loss", "expected"), [(4.0, []), (4.1, [("oracle:loss", 1)])])
def test_a_mean_of_means_is_left_to_one_process_for_the_oracle(loss, expected):
    run = healthy(parallelism="ddp")
    run.intent.reference = "micro_batches"
    change_step(run, 0, 1, loss=5.0)
    assert found(verdicts_of(["oracle"], run, lambda o: o.job.replay and change_step(o, 0, 1, loss=loss))) == expected


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"trainer": "grpo"}, "causal_lm, sft, dpo"),
        ({"quantization": "nf4"}, "quantized"),
        ({"trainer_args": {"label_smoothing_factor": 0.1}}, "label_smoothing_factor"),
    ],
)
def test_the_oracle_says_why_it_does_not_apply(settings, reason):
    verdicts = verdicts_of(["oracle"], healthy(**settings), pytest.fail)
    assert (verdicts.checked, verdicts.findings) == ([], [])
    assert reason in str(verdicts.not_checked["oracle"])


def test_a_crash_of_the_textbook_is_named_as_such():
    verdicts = verdicts_of(["oracle"], healthy(), crashed)
    assert f"the textbook implementation failed: {CRASH.message}" in str(verdicts.not_checked["oracle"])


@pytest.mark.parametrize("check", ["resume", "export"])
def test_a_trainer_that_saves_nothing_is_not_checked(check):
    verdicts = verdicts_of([check], healthy())
    assert (verdicts.findings, verdicts.checked, "saved no" in str(verdicts.not_checked[check])) == ([], [], True)


@pytest.mark.parametrize(
    ("checks", "expected"), [(["export", "resume"], "export"), (["resume"], "resume"), (["parity"], "crash")]
)
def test_a_crash_in_saving_belongs_to_the_check_that_asked_for_it(checks, expected):
    (finding,) = verdicts_of(checks, crashed(healthy(), was_saving=True)).findings
    assert (finding.check, finding.message.startswith("while saving")) == (expected, expected != "crash")


@pytest.fixture
def exported(tmp_path):
    """Returns the findings on a run whose logits are all 1, and the jobs that loaded its model."""

    def with_logits(run, name, value, width):
        (folder := RunFolder(tmp_path / name)).output.mkdir(parents=True)
        numpy.save(folder.output / LOGITS_FILE, numpy.full((2, width), value))
        return dataclasses.replace(run, folder=folder)

    def check(run, reloaded, width=4):
        def reload(other):
            asked.append(other.job.training)
            return crashed(other) if reloaded is None else with_logits(other, "reloaded", reloaded, width)

        asked, run = [], with_logits(run, "saved", 1.0, width)
        run.intent.export = str(run.folder.output)
        return verdicts_of(["export"], run, reload).findings, asked

    return check


@pytest.mark.parametrize(
    ("precision", "rounding", "reloaded", "passes"),
    [
        ("fp32", 2.0**-24, 1.000001, True),
        ("fp32", 2.0**-24, 1.001, False),
        ("fp32", 2.0**-24, math.nan, False),
        ("fp32", 2.0**-8, 1.001, True),
        ("bf16", 2.0**-24, 1.01, True),
        ("bf16", 2.0**-24, 1.1, False),
    ],
)
def test_the_reloaded_logits_equal_the_trained_ones_within_rounding(exported, precision, rounding, reloaded, passes):
    run = healthy(precision=precision)
    run.recording.weight_rounding, run.recording.uses_16_bits = rounding, precision != "fp32"
    assert [finding.signature for finding in exported(run, reloaded)[0]] == ([] if passes else ["export:logits"])


@pytest.mark.parametrize(("width", "is_scorer"), [(4, False), (1, True)])
def test_a_model_is_saved_by_its_ranks_and_reloaded_by_one_process(exported, width, is_scorer):
    _, (job,) = exported(healthy(parallelism="zero3"), 1.0, width)
    assert (job.task, job.ranks, job.task_input["is_scorer"]) == ("reload", 1, is_scorer)


def test_a_model_that_does_not_load_is_a_finding(exported):
    (finding,), _ = exported(healthy(), None)
    assert (finding.signature, finding.message) == (
        "export:KeyError",
        f"what save_model wrote does not load: {CRASH.message}",
    )
