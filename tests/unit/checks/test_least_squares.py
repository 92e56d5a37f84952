"""How a command's gradient is fitted to its parts, with replays whose numbers are made up."""

from pathlib import Path

import numpy
import pytest

from samestep.checks import parity
from samestep.checks.basis import Against, Basis
from samestep.checks.compare.least_squares import fit
from samestep.checks.compare.tolerances import FP32
from samestep.checks.run import Evidence, FinishedRun, NotApplicable
from samestep.engine.jobs import job_for
from samestep.errors import CannotRun
from samestep.records.events import Outcome
from samestep.records.finding import Finding
from samestep.records.job import RunFolder
from samestep.records.recording import LoaderPass, MicroBatch, Recording, Step, tensor_key
from samestep.scenario.load import make_case

A, B, ELSE = numpy.random.default_rng(0).normal(size=(3, 40))
MEAN = (A + B) / 2


def run_of(job, gradient, losses, update=-MEAN, **facts):
    """A run of one step, with one rank for each loss."""
    if gradient is None:
        return FinishedRun(job, RunFolder(Path()), [], [], Outcome(Finding("crash", "no such buffer")))
    kinds = [("weights", 0, ELSE), ("weights", 1, ELSE), ("applied_gradient", 1, gradient), ("update", 1, update)]
    tensors = {tensor_key(kind, step, "Net#0:weight@"): value for kind, step, value in kinds}
    known = {"is_launched": True, "passes": [LoaderPass(0, [1], False)], "stored_steps": 1}
    steps = [Step(1, [MicroBatch(loss, 8)], [0.1], **facts) for loss in losses]
    recordings = [Recording(rank, len(losses), steps=[step], **known) for rank, step in enumerate(steps)]
    return FinishedRun(job, RunFolder(Path()), recordings, [tensors] * len(losses))


def verdict(gradient, *, full=MEAN, parts=(A, B), losses=(2.0, 3.0), update=-MEAN, control="same"):
    """The messages of the findings, the notes and remarks, and the number of replays."""
    replays = set()

    def execute(job):
        if job.inspection:
            raise CannotRun("not inspected")
        replays.add(repr(job))
        (turn,) = job.replay.dealing.turns
        if len(turn) == 1:
            return run_of(job, parts[turn[0]], [2.0 + turn[0]])
        return run_of(job, ELSE if job.replay.reseeds and control != "same" else full, [2.5])

    job = job_for(make_case({"command": ["train"], "gpus": 2, "steps": 1}, Path()), "virtual")
    evidence = Evidence(run_of(job, gradient, losses, update), execute)
    return (
        " ".join(finding.message for finding in parity.check(evidence)),
        evidence.notes + evidence.remarks,
        len(replays),
    )


@pytest.mark.parametrize("weights", [(0.5, 0.5), (0.274, 0.226), (0.7, 0.3), (1, 0), (1, 1)])
def test_a_fit_finds_the_weights(weights):
    found = fit({"w": weights[0] * A + weights[1] * B}, [{"w": A}, {"w": B}], FP32)
    assert (found.weights, found.is_exact) == (pytest.approx(weights, abs=1e-9), True)


def test_a_fit_shows_what_the_parts_leave_over():
    found = fit({"w": MEAN + 0.01 * ELSE}, [{"w": A}, {"w": B}], FP32)
    assert (found.is_exact, 0.005 < found.residual < 0.02) == (False, True)


def test_parts_that_are_alike_get_equal_weights():
    assert fit({"w": A * (1 + 1e-7)}, [{"w": A}, {"w": A + 1e-7 * B}], FP32).weights == [0.5, 0.5]


def test_a_full_batch_that_agrees_needs_no_parts():
    assert verdict(MEAN) == ("", [], 1)
    assert verdict(A + B, full=A + B) == ("", [], 1)


@pytest.mark.parametrize(("full", "against"), [(MEAN, Against.ONE_PROCESS), (None, Against.PARTS)])
def test_the_result_names_the_reference_that_decided(monkeypatch, full, against):
    named = []
    monkeypatch.setattr(Evidence, "held_to", lambda _, *arguments: named.append(arguments))
    verdict(MEAN, full=full)
    assert named == [("parity", Basis(against, (1, 1)))]


def test_any_weighted_mean_passes_without_a_full_batch():
    assert verdict(0.7 * A + 0.3 * B, full=None)[0] == ""


def test_a_mean_of_means_passes_with_a_remark():
    found, (note,), _ = verdict(MEAN, full=0.7 * A + 0.3 * B)
    assert (found, "not a mean over rows" in note) == ("", True)


@pytest.mark.parametrize("full", [MEAN, None], ids=["full batch", "parts alone"])
@pytest.mark.parametrize(
    ("gradient", "words"),
    [
        (MEAN / 2, "each rank counts for 0.25 instead of 0.5"),
        (0.274 * A + 0.226 * B, "sum to 0.5 instead of 1"),
        (A + B, "each rank counts for 1 instead of 0.5"),
        (A, "rank 1 counts for 0 instead of 0.5"),
        (MEAN * 1.001, "gradient norm"),
        (MEAN + 0.01 * ELSE, "the gradient of weight"),
    ],
)
def test_a_wrong_gradient_is_told_in_the_users_terms(gradient, words, full):
    assert words in verdict(gradient, full=full)[0]


def test_another_update_of_the_same_gradient_is_found():
    assert "another update" in verdict(MEAN, update=-1.01 * MEAN)[0]


def test_coupled_ranks_are_held_to_the_full_batch():
    coupled = {"losses": (4.0, 5.5), "full": MEAN + ELSE}
    assert verdict(MEAN + ELSE, **coupled)[0] == ""
    assert "gradient" in verdict(MEAN - ELSE, **coupled)[0]
    with pytest.raises(NotApplicable, match="random numbers"):
        verdict(MEAN - ELSE, **coupled, control="other")


@pytest.mark.parametrize(
    ("world", "words"),
    [({"parts": (None, None)}, "does not run as one process: no such buffer"), ({}, "more than its own batches")],
)
def test_a_run_without_a_reference_names_the_obstacle_and_the_option(world, words):
    with pytest.raises(NotApplicable, match=f"{words}.*--reference"):
        verdict(ELSE, full=None, losses=(4.0, 5.5), **world)


def test_a_mean_with_nearly_equal_weights_is_not_taken_for_a_wrong_factor():
    draws = numpy.random.default_rng(0)
    shared, own = draws.standard_normal(1000), draws.standard_normal(1000)
    parts = [{"weight": 1.2 * shared + 0.01 * own}, {"weight": shared}]
    gradient = {"weight": 0.502 * parts[0]["weight"] + 0.498 * parts[1]["weight"]}
    found = fit(gradient, parts, FP32)
    assert (found.is_exact, found.total) == (True, pytest.approx(1, abs=1e-9))
