"""The rules for logged numbers, promised rows, schedules, clipping, routers and samples, given an intent."""

import dataclasses
from pathlib import Path

import pytest

from samestep.scenario.load import make_case
from support.runs import A, change_step, healthy, log, scale, signatures, verdicts_of


@pytest.mark.parametrize(
    ("name", "own", "expected", "precision", "is_found"),
    [
        ("reward", (9.8, 9.6), (4.9, 4.8), "fp32", True),
        ("reward", (9.8, 9.6), (4.9, 4.8), "bf16", True),
        ("logps/chosen", (-30.0, -31.0), (-30.0, -31.1), "fp32", True),
        ("loss", (4.9001, 4.8), (4.9, 4.8), "fp32", False),
        ("train_samples_per_second", (9.0, 9.0), (4.0, 4.0), "fp32", False),
        ("accuracy", (0.5, 0.25), (0.5625, 0.25), "fp32", False),
        ("accuracy", (0.5, 0.5), (0.5625, 0.25), "fp32", True),
        ("accuracy", (0.0, 0.1), (0.5625, 0.5), "bf16", False),
    ],
)
def test_a_logged_number_is_held_against_the_reference(name, own, expected, precision, is_found):
    def alter(other, values=expected):
        log(other, name, *values)
        other.recording.uses_16_bits = precision != "fp32"

    alter(run := healthy(parallelism="ddp", precision=precision), own)
    assert signatures(["metrics"], run, alter) == ([f"metrics:{name}"] if is_found else [])


@pytest.mark.parametrize(("second", "expected"), [(9.8, ["metrics:reward"]), (5.0, [])])
def test_a_command_may_log_a_number_of_each_ranks_own(second, expected):
    log(run := healthy(parallelism="ddp"), "reward", 9.8)
    run.timeline.entries[-1].numbers["reward"], run.intent.is_exact = second, False
    assert signatures(["metrics"], run, lambda other: log(other, "reward", 4.9)) == expected


def test_a_mean_over_micro_batches_may_equal_a_run_with_the_same_ones():
    log(run := healthy(parallelism="ddp", grad_accum=2), "entropy", 4.1, 4.2)

    def alter(other):
        log(other, "entropy", *((4.1, 4.2) if other.job.training.grad_accum == 2 else (4.0, 4.0)))

    assert verdicts_of(["metrics"], run, alter).checked == ["metrics"]
    assert signatures(["metrics"], run, alter) == []


@pytest.mark.parametrize(
    ("own", "in_pieces", "is_found"), [(4.02, 3.99, False), (4.02, 3.0, False), (4.2, 3.99, True), (6.0, 8.0, True)]
)
def test_a_number_may_differ_about_as_much_as_plain_runs_do_among_themselves(own, in_pieces, is_found):
    log(run := healthy(parallelism="ddp", grad_accum=2), "entropy", own, 4.0)

    def alter(other):
        log(other, "entropy", in_pieces if other.job.training.grad_accum > 1 else 4.0, 4.0)

    assert signatures(["metrics"], run, alter) == ["metrics:entropy"] * is_found


@pytest.mark.parametrize(
    ("own", "reordered", "expected"),
    [(1.2e-5, 3e-6, []), (1.2e-5, 0.0, ["parity:gradient"]), (1e-3, 1e-3, ["parity:gradient"])],
    ids=["rounding", "steady in one process", "too large for rounding"],
)
def test_a_gradient_that_cancels_may_differ_as_it_does_with_rows_in_another_order(own, reordered, expected):
    def alter(other):
        dealing = other.job.replay and other.job.replay.dealing
        size = own if not dealing else reordered if dealing.turns == [[1, 0]] else 0.0
        scale(other, "applied_gradient", 1, size, [A])

    alter(run := healthy(parallelism="ddp", steps=1))
    assert signatures(["parity"], run, alter) == expected


def test_metrics_leave_a_difference_in_training_to_parity():
    log(run := healthy(parallelism="ddp"), "loss", 8.0, 8.0)
    change_step(run, 0, 1, loss=12.5)
    verdicts = verdicts_of(["parity", "metrics"], run, lambda other: log(other, "loss", 4.0, 4.0))
    assert ([finding.check for finding in verdicts.findings], list(verdicts.not_checked)) == (["parity"], ["metrics"])


@pytest.mark.parametrize(
    ("settings", "trained", "expected"),
    [
        ({}, [*range(21), *range(11)], []),
        ({}, [*range(21), *range(11)] * 2, []),
        ({}, range(16), ["data:lost rows"]),
        ({}, [*range(21), *range(12)], ["data:repeated rows"]),
        ({"trainer_args": {"dataloader_drop_last": True}}, range(16), []),
        ({"trainer_args": {"dataloader_drop_last": True}}, range(15), ["data:lost rows"]),
    ],
)
def test_each_row_is_trained_on_once_apart_from_padding(settings, trained, expected):
    run = healthy(parallelism="ddp", rows=21, **settings)
    run.intent.rows = [[f"{row + 4} 9 9"] for row in range(21)]
    for recording in run.recordings:
        recording.steps = [dataclasses.replace(step, tokens=[]) for step in recording.steps]
    change_step(run, 0, 1, tokens=[[1, row + 4, 9, 9, 7, 2] for row in trained])
    assert signatures(["data"], run) == expected


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({"rows": 21}, 2),
        ({"rows": 17, "epochs": 3, "parallelism": "ddp", "grad_accum": 4}, 6),
        ({"rows": 17, "parallelism": "ddp", "trainer_args": {"dataloader_drop_last": True}}, 1),
        ({"epochs": 2}, 6),
    ],
)
def test_the_steps_follow_from_the_epochs(settings, steps):
    assert make_case(settings, Path()).settings.steps == steps


def test_another_learning_rate_is_a_finding():
    slower = lambda other: change_step(other, 0, 2, learning_rates=[0.05])  # noqa: E731
    (finding,) = verdicts_of(["parity"], healthy(parallelism="ddp"), slower).findings
    assert (finding.message, finding.step) == ("the learning rate is 0.1, against 0.05 in one process", 2)


def clipped(run, factor):
    scale(run, "unclipped_gradient", 1, factor, source="applied_gradient")


@pytest.mark.parametrize(
    ("factor", "expected"), [(10, []), (10.01, ["parity:gradient norm"]), (1, ["parity:gradient norm"])]
)
def test_clipping_hides_no_factor(factor, expected):
    clipped(run := healthy(parallelism="ddp"), factor)
    assert signatures(["parity"], run, lambda other: clipped(other, 10)) == expected


@pytest.mark.parametrize(("norm", "expected"), [(30.0, []), (60.0, ["parity:gradient norm"])])
def test_a_stated_norm_shows_a_factor_behind_clipping_that_was_not_seen(norm, expected):
    change_step(run := healthy(parallelism="ddp"), 0, 1, stated_norm=norm)
    assert signatures(["parity"], run, lambda other: change_step(other, 0, 1, stated_norm=30.0)) == expected


def test_clipping_on_one_side_only_is_named():
    def clip(other):
        clipped(other, 1)
        scale(other, "applied_gradient", 1, 0.1)

    verdicts = verdicts_of(["parity"], healthy(parallelism="zero2"), clip)
    assert "the same gradient is clipped differently" in verdicts.findings[0].message


@pytest.mark.parametrize(("times", "expected"), [(1, []), (2, ["parity:router loss"])])
def test_a_routers_loss_counts_once_however_many_micro_batches_have_it(times, expected):
    def with_router(run):
        is_whole = run.job.layout.data_parallel_size * run.job.training.grad_accum == 1
        for recording in run.recordings:
            term = 0.5 if is_whole else 0.52
            change_step(run, recording.rank, 1, router_loss=term, loss=4 + term * (1 if is_whole else times))

    with_router(run := healthy(parallelism="ddp"))
    assert signatures(["parity"], run, with_router) == expected


@pytest.mark.parametrize(("share", "expected"), [(1.0, []), (0.5, ["parity:sampling window"])])
def test_steps_that_share_their_samples_add_up_to_one_larger_step(share, expected):
    def with_gradients(other):
        for step in (1, 2) if other.job.replay.holds_weights else ():
            scale(other, "applied_gradient", step, (step - 0.5) * share)

    run = healthy(trainer="grpo", parallelism="ddp")
    run.intent.steps_per_sample = 2
    assert signatures(["parity"], run, with_gradients) == expected


def test_ranks_with_the_same_tokens_have_not_split_their_rows():
    run = healthy(parallelism="cp")
    change_step(run, 1, 1, tokens=run.recording.steps[0].tokens)
    assert signatures(["engagement"], run) == ["engagement:sequence shards"]


@pytest.mark.parametrize(
    ("settings", "router_loss", "reason"),
    [
        ({"parallelism": "cp"}, 0.1, "a router is balanced over each rank's pieces"),
        ({"parallelism": "dp", "rows": 21, "grad_accum": 2}, 0.1, "a short batch does not reach all alike"),
        ({"parallelism": "dp", "rows": 24, "grad_accum": 2}, 0.1, None),
        ({"parallelism": "dp", "rows": 21, "grad_accum": 2}, 0.0, None),
        ({"parallelism": "cp"}, 0.0, None),
    ],
)
def test_a_run_that_no_other_equals_is_not_held_to_one(settings, router_loss, reason):
    run = healthy(trainer="causal_lm", **settings)
    run.intent.rows = [["4"]] * settings.get("rows", 0)
    change_step(run, 0, 1, router_loss=router_loss)
    verdicts = verdicts_of(["parity"], run, lambda other: change_step(other, 0, 1, loss=9.0))
    assert bool(verdicts.findings) == (reason is None)
    assert reason is None or reason in str(verdicts.not_checked["parity"])
