"""The rules for ranks, references and loaders in a run without an intent, each where it holds and where it fails."""

import dataclasses
from pathlib import Path

import numpy
import pytest

from samestep.checks import data, rollouts
from samestep.checks.compare import ranks
from samestep.checks.compare.differences import differences
from samestep.checks.compare.numbers import numbers_of
from samestep.checks.compare.tolerances import FP32
from samestep.checks.run import Evidence, FinishedRun, NothingToCompare
from samestep.engine.jobs import job_for
from samestep.records.job import RunFolder
from samestep.records.recording import Epoch, LoaderPass, MicroBatch, Recording, Samples, Step, tensor_key
from samestep.scenario.load import make_case

FIRST, SECOND = "Net#0:first@", "Net#0:second@"
STEP = Step(1, [MicroBatch(2.0)], [0.1])


def recorded(rows=(range(0, 32, 2), range(1, 32, 2)), **epoch):
    """A healthy run of two steps, with one rank for each list of rows."""
    job = job_for(make_case({"command": ["train"], "gpus": len(rows), "steps": 2}, Path()), "virtual")
    recordings, tensors = [], []
    for rank, own in enumerate(rows):
        listed = dataclasses.replace(Epoch("32 rows", list(own), True, 4, location="train.py:9"), **epoch)
        recording = Recording(
            rank,
            len(rows),
            steps=[STEP] * 2,
            passes=[LoaderPass(0, [1, 2], False)],
            epoch=listed,
            stored_steps=2,
            has_listed_epoch=True,
        )
        recordings.append(recording)
        kinds = [("weights", 0), ("weights", 1), ("weights", 2), ("applied_gradient", 1), ("applied_gradient", 2)]
        tensors.append({tensor_key(*kind, name): numpy.ones(4) for kind in kinds for name in (FIRST, SECOND)})
    return FinishedRun(job, RunFolder(Path()), recordings, tensors)


def put(run, rank, kind, step, values, names=(FIRST,)):
    run.stored_tensors[rank].update({tensor_key(kind, step, name): numpy.ones(4) * values for name in names})


def restep(run, rank, **changes):
    run.recordings[rank].steps[1] = dataclasses.replace(run.recordings[rank].steps[1], **changes)


def without_gradients(run):
    for stored in run.stored_tensors:
        for key in [key for key in stored if "gradient" in key]:
            del stored[key]


@pytest.mark.parametrize(
    ("plant", "words", "step"),
    [
        (lambda run: put(run, 1, "weights", 0, 2), "start from different weights", None),
        (lambda run: put(run, 1, "applied_gradient", 2, 1.001), "they apply different gradients", 2),
        (lambda run: put(run, 1, "weights", 2, 1 + 1e-9), "their weights differ", 2),
        (lambda run: put(run, 1, "applied_gradient", 1, numpy.inf), "the gradient of first is infinite", 1),
        (lambda run: restep(run, 1, stated_loss=numpy.nan), "the loss is NaN", 2),
        (lambda run: restep(run, 1, learning_rates=[0.2]), "rate is 0.2", 2),
        (lambda run: run.recordings[1].steps.pop(), "rank 1 took 1 optimizer steps while rank 0 took 2", None),
        (without_gradients, "was handed no gradient", 1),
    ],
)
def test_the_ranks_are_held_to_each_other(plant, words, step):
    run = recorded()
    assert ranks.first_fault(run) is None
    plant(run)
    finding = ranks.first_fault(run)
    assert (words in finding.message, finding.step) == (True, step), finding


def difference(plant):
    run = recorded()
    for rank in range(2):
        plant(run, rank)
    reference = numbers_of(recorded([range(32)]))
    return next(iter(differences(numbers_of(run), reference, FP32, "one process", losses=True)), None)


def clip_too_far(run, rank):
    put(run, rank, "unclipped_gradient", 2, 1, (FIRST, SECOND))
    put(run, rank, "applied_gradient", 2, 0.7, (FIRST, SECOND))


@pytest.mark.parametrize(
    ("plant", "words"),
    [
        (lambda run, rank: put(run, rank, "applied_gradient", 2, 2, (FIRST, SECOND)), "the world size"),
        (lambda run, rank: put(run, rank, "applied_gradient", 2, 1.001, (FIRST, SECOND)), "gradient norm"),
        (lambda run, rank: put(run, rank, "applied_gradient", 2, [1, -1, 1, 1]), "first"),
        (clip_too_far, "clipped gradient"),
        (lambda run, rank: restep(run, rank, stated_loss=2.01), "loss"),
    ],
)
def test_a_run_is_held_to_its_reference(plant, words):
    finding = difference(plant)
    assert (words in finding.message, finding.step) == (True, 2), finding


def test_rounding_and_a_loss_that_is_divided_later_are_no_difference():
    assert difference(lambda run, rank: put(run, rank, "applied_gradient", 2, 1 + 1e-6)) is None
    assert difference(lambda run, rank: restep(run, rank, stated_loss=8.0)) is None


def data_findings(run, alone=range(32)):
    evidence = Evidence(run, execute=None, alone=recorded([alone]))
    return [(finding.kind, finding.location) for finding in data.check(evidence)]


@pytest.mark.parametrize(
    ("run", "kind"),
    [
        (recorded([range(32), range(32)]), "same rows"),
        (recorded([range(16), range(23, 7, -1)]), "same rows"),
        (recorded([range(16), range(26, 10, -1)]), "same rows"),
        (recorded([[0, 1, 2, 3] * 2 + [4, 5, 6, 7] * 2], dataset="", workers=2), "same rows"),
        (recorded([range(0, 32, 4), range(1, 32, 4)]), "lost rows"),
        (recorded(next_rows=list(range(0, 32, 2))), "same order"),
    ],
)
def test_faults_in_the_data_name_the_loop(run, kind):
    assert data_findings(run) == [(kind, "train.py:9")]


@pytest.mark.parametrize(
    ("run", "alone"),
    [
        (recorded(), range(32)),
        (recorded([range(0, 32, 2), [*range(1, 31, 2), 0]]), range(31)),
        (recorded(), range(37)),
        (recorded(next_rows=list(range(31, 0, -2))), range(32)),
    ],
    ids=["split", "padded", "last batch dropped", "shuffled anew"],
)
def test_what_samplers_do_on_purpose_is_no_finding(run, alone):
    assert data_findings(run, alone) == []


def without_loader(**by_rank):
    run = recorded()
    for rank, recording in enumerate(run.recordings):
        own = {name: values[rank] for name, values in by_rank.items()}
        vars(recording).update({"passes": [], "epoch": None, "batch_location": "train.py:5", **own})
    return run


def test_ranks_that_draw_one_stream_are_found_even_some_batches_apart():
    assert data_findings(without_loader(stream=[range(40), range(100, 140)])) == []
    assert data_findings(without_loader(stream=[range(40), range(12, 52)])) == [("same rows", "train.py:5")]
    assert data_findings(without_loader(stream=[[0, 1] * 20] * 2)) == []


def test_a_stream_of_the_same_samples_is_left_to_rollouts():
    alike, apart = ([[Samples(1, drawn, 50)] for drawn in each] for each in ((5, 5), (5, 6)))
    assert data_findings(without_loader(stream=[range(40)] * 2, samples=apart)) == [("same rows", "train.py:5")]
    with pytest.raises(NothingToCompare, match="draw alike"):
        data_findings(without_loader(stream=[range(40)] * 2, samples=alike))


def test_ranks_that_compute_one_forward_pass_may_share_their_rows():
    run = without_loader(stream=[range(40)] * 2, peers=[[0, 1]] * 2, given=[{"loader": 7}] * 2)
    assert data_findings(run) == []


def test_a_loop_that_shows_no_rows_is_not_listed_as_checked():
    with pytest.raises(NothingToCompare, match="which rows"):
        data_findings(without_loader())


@pytest.mark.parametrize(
    ("other", "surprise", "is_found"),
    [((1, 5), 50, True), ((1, 6), 50, False), ((2, 5), 50, False), ((1, 5), 0.1, False)],
    ids=["same", "other tokens", "other prompts", "nearly greedy"],
)
def test_ranks_that_sample_alike_are_found_unless_chance_explains_it(other, surprise, is_found):
    run = without_loader(
        stream=[range(40), range(100, 140)], samples=[[Samples(*s, surprise)] for s in ((1, 5), other)]
    )
    findings = rollouts.check(Evidence(run, execute=None))
    assert [finding.kind for finding in findings] == (["same samples"] if is_found else [])


@pytest.mark.parametrize(("other", "is_found"), [(range(16, 32), False), (range(4, 20), True)])
def test_data_sets_of_each_ranks_own_must_not_overlap(other, is_found):
    run = recorded()
    for recording, contents in zip(run.recordings, (range(16), other), strict=True):
        vars(recording.epoch).update(dataset=f"of rank {recording.rank}", contents=list(contents))
    assert bool(data_findings(run)) == is_found


def test_a_reference_is_clipped_by_the_true_norm_and_not_by_its_sketchs():
    run = recorded([range(32)])
    put(run, 0, "unclipped_gradient", 2, 1, (FIRST, SECOND))
    put(run, 0, "applied_gradient", 2, 1 / 3, (FIRST, SECOND))  # the true norm is 3, and that of the sketches 2.83
    reference = numbers_of(recorded([range(32)]))
    for squares, is_found in (({FIRST: 0.5, SECOND: 0.5}, False), ({FIRST: 0.6, SECOND: 0.5}, True)):
        restep(run, 0, clip_norm=1.0, engine_clips=True, applied_squares=squares)
        assert bool(differences(numbers_of(run), reference, FP32, "one process", losses=False)) == is_found
