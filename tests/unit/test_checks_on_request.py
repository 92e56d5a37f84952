"""Each rule of `oracle`, `resume` and `export`, on made-up runs in which it holds and in which it fails."""

import dataclasses
import math

import numpy
import pytest

from samestep.checks.registry import run_checks
from samestep.checks.run import Evidence
from samestep.records.events import Outcome
from samestep.records.finding import Finding
from samestep.records.trace import tensor_key
from support.runs import change_step, healthy

CRASH = Finding("crash", "KeyError: 'weight'", kind="KeyError")


def verdicts_of(check, run, **further):
    """`further` has the run that answers each task. The jobs that the check asked for are returned by task."""
    asked = {}

    def execute(job):
        if job.inspection:
            return run
        asked[job.task] = job
        return dataclasses.replace(further[job.task], job=job)

    return run_checks([check], Evidence(run, execute)), asked


def found(verdicts):
    return [(finding.signature, finding.step) for finding in verdicts.findings]


def crashed():
    return dataclasses.replace(healthy(), outcome=Outcome(CRASH))


def shift(run, key, by):
    for tensors in run.stored_tensors:
        tensors[key] += by


def test_the_oracle_takes_the_first_steps_rows_in_one_process_and_fp32():
    run = healthy(parallelism="zero2", precision="bf16", grad_accum=2)
    verdicts, asked = verdicts_of("oracle", run, oracle=healthy())
    assert (verdicts.findings, verdicts.checked) == ([], ["oracle"])
    job = asked["oracle"]
    assert (job.ranks, job.grad_accum, job.precision) == (1, 1, "fp32")
    assert sorted(map(int, job.task_input["rows"])) == list(range(16))


@pytest.mark.parametrize(
    ("alter", "expected"),
    [
        (lambda run: change_step(run, 0, 1, loss=4.001), [("oracle:loss", 1)]),
        (lambda run: change_step(run, 0, 1, gradient_squares=9.01), [("oracle:gradient norm", 1)]),
        (lambda run: shift(run, "weights/1/a", 0.001), [("oracle:update", 1)]),
        (lambda run: shift(run, "weights/0/a", 0.001), [("oracle:starting value", 0)]),
        (lambda run: change_step(run, 0, 2, loss=math.nan), [("oracle:not finite", 2)]),
        (lambda run: change_step(run, 0, 1, loss=4.00001), []),
        (lambda run: change_step(run, 0, 2, loss=5.0), []),
    ],
)
def test_the_oracle_holds_the_first_step_to_the_textbook(alter, expected):
    alter(run := healthy())
    assert found(verdicts_of("oracle", run, oracle=healthy())[0]) == expected


def test_under_another_optimizer_the_oracle_compares_all_but_the_update():
    run = healthy(trainer_args={"weight_decay": 0.1})
    shift(run, "weights/1/a", 0.001)
    assert found(verdicts_of("oracle", run, oracle=healthy())[0]) == []
    change_step(run, 0, 1, loss=4.001)
    assert found(verdicts_of("oracle", run, oracle=healthy())[0]) == [("oracle:loss", 1)]


@pytest.mark.parametrize(("loss", "expected"), [(4.0, []), (4.1, [("oracle:loss", 1)])])
def test_a_mean_of_means_is_left_to_one_process_for_the_oracle(loss, expected):
    run, alone = healthy(parallelism="ddp"), healthy()
    run.traces[0].reference = "micro_batches"
    change_step(run, 0, 1, loss=5.0)
    change_step(alone, 0, 1, loss=loss)
    assert found(verdicts_of("oracle", run, train=alone, oracle=healthy())[0]) == expected


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"trainer": "grpo"}, "causal_lm, sft, dpo"),
        ({"quantization": "nf4"}, "quantized"),
        ({"trainer_args": {"label_smoothing_factor": 0.1}}, "label_smoothing_factor"),
    ],
)
def test_the_oracle_says_why_it_does_not_apply(settings, reason):
    verdicts, asked = verdicts_of("oracle", healthy(**settings))
    assert (verdicts.checked, verdicts.findings, asked) == ([], [], {})
    assert reason in str(verdicts.not_checked["oracle"])


def test_a_crash_of_the_textbook_is_named_as_such():
    (finding,) = verdicts_of("oracle", healthy(), oracle=crashed())[0].findings
    assert (finding.check, finding.message) == ("oracle", "in the textbook implementation: KeyError: 'weight'")


@pytest.fixture
def resumed():
    """The last two steps of `healthy(steps=5)`, as fresh ranks record them."""
    run = healthy()
    for key in run.stored_tensors[0]:
        shift(run, key, 3)
    return run


def test_a_resumed_run_that_goes_on_as_the_whole_one_passes(resumed):
    whole = healthy(steps=5)
    verdicts, asked = verdicts_of("resume", healthy(), checkpoint=whole, resume=resumed)
    assert (verdicts.findings, verdicts.checked) == ([], ["resume"])
    assert {(job.steps, job.steps_per_epoch, job.task_input["step"]) for job in asked.values()} == {(5, 2, 3)}
    assert asked["resume"].task_input["folder"] == str(whole.folder.output)


@pytest.mark.parametrize(
    ("alter", "expected"),
    [
        (lambda run: shift(run, "weights/0/a", -3), ("resume:starting value", 3)),
        (lambda run: change_step(run, 0, 1, rows=["other"] * 16), ("resume:data", 4)),
        (lambda run: change_step(run, 0, 2, loss=4.001), ("resume:loss", 5)),
        (lambda run: shift(run, "weights/2/b", 0.001), ("resume:update", 5)),
        (lambda run: run.traces[0].steps.pop(), ("resume:steps", None)),
    ],
)
def test_a_resumed_run_that_differs_fails_at_the_whole_runs_step(resumed, alter, expected):
    alter(resumed)
    verdicts, _ = verdicts_of("resume", healthy(), checkpoint=healthy(steps=5), resume=resumed)
    assert found(verdicts) == [expected]
    assert verdicts.findings[0].message.startswith("after resuming from step 3: ")


@pytest.mark.parametrize(
    ("task", "when"),
    [("checkpoint", "in a run that saves a checkpoint after step 3"), ("resume", "after resuming from step 3")],
)
def test_a_crash_in_saving_or_resuming_says_which(task, when):
    (finding,) = verdicts_of("resume", healthy(), **{"checkpoint": healthy(steps=5), task: crashed()})[0].findings
    assert (finding.signature, finding.message) == ("resume:KeyError", f"{when}: {CRASH.message}")


@pytest.mark.parametrize(("check", "task"), [("resume", "checkpoint"), ("export", "export")])
def test_a_trainer_that_cannot_save_is_not_checked(check, task):
    refusal = dataclasses.replace(healthy(), outcome=Outcome(unsupported="it needs a Trainer"))
    verdicts, _ = verdicts_of(check, healthy(), **{task: refusal})
    assert (verdicts.findings, verdicts.checked, str(verdicts.not_checked[check])) == ([], [], "it needs a Trainer")


def with_logits(value, width=4):
    run = healthy()
    run.stored_tensors[0][tensor_key("logits", 0)] = numpy.full((2, width), value)
    return run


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
def test_the_reloaded_logits_equal_the_trained_ones_within_rounding(precision, rounding, reloaded, passes):
    saved = with_logits(1.0)
    saved.traces[0].weight_rounding = rounding
    verdicts, _ = verdicts_of("export", healthy(precision=precision), export=saved, reload=with_logits(reloaded))
    assert (found(verdicts), verdicts.checked) == ([] if passes else [("export:logits", None)], ["export"])


@pytest.mark.parametrize(("width", "is_scorer"), [(4, False), (1, True)])
def test_a_model_is_saved_by_its_ranks_and_reloaded_by_one_process(width, is_scorer):
    run = with_logits(1.0, width)
    _, asked = verdicts_of("export", healthy(parallelism="zero3"), export=run, reload=run)
    assert (asked["export"].ranks, asked["export"].steps, asked["reload"].ranks) == (2, 1, 1)
    assert asked["reload"].task_input == {"folder": str(run.folder.output), "is_scorer": is_scorer}


@pytest.mark.parametrize(
    ("task", "when"), [("export", "while saving"), ("reload", "what save_model wrote does not load")]
)
def test_a_crash_in_saving_or_loading_says_which(task, when):
    (finding,) = verdicts_of("export", healthy(), **{"export": with_logits(1.0), task: crashed()})[0].findings
    assert (finding.signature, finding.message) == ("export:KeyError", f"{when}: {CRASH.message}")
