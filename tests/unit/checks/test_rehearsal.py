"""The rules by which the rest of a command's run is judged, each on a made-up timeline where it holds and fails."""

from dataclasses import replace
from pathlib import Path

import pytest

from samestep.checks import export, files
from samestep.checks.compare import evaluation as evaluating
from samestep.checks.resume import check as check_resume
from samestep.checks.run import Evidence, FinishedRun, NotApplicable
from samestep.checks.timeline import Timeline
from samestep.engine import rehearsals
from samestep.engine.jobs import job_for
from samestep.records.events import Outcome
from samestep.records.finding import Finding
from samestep.records.intent import Intent
from samestep.records.job import RunFolder
from samestep.records.recording import Recording, Step
from samestep.records.replay import Replay
from samestep.records.timeline import Access, Entry, Evaluation, Reported, Save, SavedTensor, Update
from samestep.scenario.load import make_case

CASE = make_case({"command": ["train"], "gpus": 2}, Path())
JOB = job_for(CASE, "virtual")


def run_of(*entries, job=JOB, **outcome):
    recordings = [Recording(rank, 2, steps=[Step(1, [], [])]) for rank in range(2)]
    ending = Outcome(**{"exit_status": 0, "has_compared_steps": True, **outcome})
    return FinishedRun(job, RunFolder(Path()), recordings, [], ending, timeline=Timeline(list(entries)))


def kinds(check, *entries, execute=None, **facts):
    evidence = Evidence(run_of(*entries), execute, CASE.settings, **facts)
    return [finding.kind for finding in check(evidence)], evidence.notes


def use(rank, action, path="/out/model.pt", barriers=3, waits=0, step=4):
    return Entry("access", rank, step, location=f"train.py:{rank}", access=Access(action, path, barriers, waits))


@pytest.mark.parametrize(
    ("uses", "found"),
    [
        ([use(0, "saves"), use(1, "reads")], ["reads and saves"]),
        ([use(0, "saves"), use(1, "saves")], ["saves and saves"]),
        ([use(0, "saves"), use(1, "renames", "/out")], ["renames and saves"]),
        ([use(0, "saves"), use(1, "reads", barriers=4)], []),
        ([use(0, "saves"), use(1, "reads", waits=1)], []),
        ([use(0, "saves"), use(0, "reads")], []),
        ([use(0, "saves"), use(1, "saves", "/out/model.pt.1")], []),
        ([use(0, "reads"), use(1, "reads")], []),
    ],
)
def test_ranks_race_unless_something_orders_them(uses, found):
    assert kinds(files.check, *uses)[0] == found


@pytest.mark.parametrize("was_looked_for", [False, True])
def test_a_file_that_is_renamed_into_place_must_be_waited_for(was_looked_for):
    renames = replace(use(0, "renames"), access=Access("renames", "/out/part", 3, 0, "/out/model.pt"))
    reads = replace(use(1, "reads"), access=Access("reads", "/out/model.pt", 3, 0, None, was_looked_for))
    found = kinds(files.check, use(0, "saves", "/out/part"), renames, reads)[0]
    assert found == ([] if was_looked_for else ["reads and renames"])


def test_a_race_has_both_lines_and_a_small_file_is_a_note():
    (finding,) = files.races(Timeline([use(0, "saves"), use(1, "reads")]))
    assert [text.split()[1] for _, text in finding.details] == ["train.py:0", "train.py:1"]
    found, (note,) = kinds(files.check, use(0, "writes"), use(1, "writes"))
    assert (found, "no collective" in note) == ([], True)


@pytest.mark.parametrize(("node", "writers", "notes"), [(1, [0], 1), (0, [0], 0), (1, [0, 1], 0)])
def test_reading_what_only_another_node_wrote_is_a_note(node, writers, notes):
    run = run_of(*(use(rank, "saves", barriers=rank + 1) for rank in writers), use(1, "reads", barriers=4))
    run.recordings[1].node = node
    assert files.check(evidence := Evidence(run, None)) == []
    assert sum("only another node wrote, at train.py:0" in note for note in evidence.notes) == notes


def weights(step, value, ranks=(0, 1)):
    """Each rank holds one half of a weight."""
    halves = [[value, 0.0], [0.0, value]]
    return [Entry("weights", rank, step, weights={f"Net#0:w@({rank},)": halves[rank]}) for rank in ranks]


def saved(digest, shape=(8,), has_own_part=True, rank=0, path="/out/model.safetensors"):
    tensor = SavedTensor("w", "Net#0:w", list(shape), 8, 1e-7, has_own_part, digest)
    return Entry("save", rank, 4, save=Save(path, 1, [tensor]))


def converted(*digests):
    tensors = [SavedTensor(key, "", [8], 8, 1e-7, False, digest) for key, digest in zip("wv", digests, strict=True)]
    return Entry("save", 0, 0, is_first_stage=False, save=Save("/fp32.bin", 2, tensors))


NOTHING = Entry("save", 0, 4, save=Save("/out/model.safetensors", 0, []))
OTHER = [
    replace(entry, weights={**entry.weights, "Net#0:v@": [3.0, 3.0]}) for entry in (*weights(0, 1.0), *weights(4, 2.0))
]


@pytest.mark.parametrize(
    ("entries", "found"),
    [
        ([saved([2.0, 2.0])], []),
        ([saved([], (0,), False)], ["empty"]),
        ([NOTHING], ["empty"]),
        ([NOTHING, use(0, "removes", "/out/model.safetensors"), saved([2.0, 2.0], path="/out/whole.pt")], []),
        ([saved([], (4,), False)], ["shard"]),
        ([saved([], (4,), False, rank, f"/out/{rank}.pt") for rank in range(2)], []),
        ([saved([], (0,), False, rank, f"/{folder}/{rank}.pt") for rank, folder in enumerate("ab")], []),
        ([saved([], (0,), False, rank, f"/{folder}/model.pt") for rank, folder in enumerate("ab")], ["empty"]),
        ([saved([], (4,), False, rank) for rank in range(2)], ["shard"]),
        ([saved([], (0,), False), *(saved([], (4,), False, r, f"/out/{r}.pt") for r in range(2))], ["empty"]),
        ([saved([2.0, 1.0])], ["values"]),
        ([saved([0.0, 0.0], has_own_part=False)], ["zeros"]),
        ([saved([1.0, 1.0], has_own_part=False)], []),
        ([saved([1.5, 1.5], has_own_part=False)], []),
        ([saved([2.0, 2.0]), converted([2.0, 2.0], [3.0, 3.0])], []),
        ([saved([2.0, 2.0]), converted([2.0, 2.0], [2.0, 2.0])], ["values"]),
        ([saved([2.0, 2.0]), converted([0.0, 0.0], [0.0, 0.0])], ["zeros"]),
    ],
)
def test_what_is_saved_is_held_to_the_ranks_weights(entries, found):
    assert kinds(export.check, *OTHER, *entries)[0] == found


def trained(start, steps):
    """The timeline of a run that begins at `start`, with the rows, the rate, the loss and the weights of each step."""
    entries = weights(0, start)
    for step, (rows, rate, loss, value) in enumerate(steps, start=1):
        entries += [Entry("update", rank, step, update=Update([rows], [loss], [rate])) for rank in range(2)]
        entries += weights(step, value)
    return entries


@pytest.fixture
def resume(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/model.pt").touch()
    whole = trained(1.0, [(11, 0.1, 5.0, 2.0), (12, 0.1, 4.0, 3.0), (13, 0.05, 3.0, 4.0), (14, 0.05, 2.0, 5.0)])
    whole += [use(0, "saves", step=2), Entry("snapshot", 0, 2, text=str(tmp_path))]

    def check(start, first_step, reads=True, further=(), **outcome):
        entries = [*trained(start, [first_step]), *([use(0, "reads", step=0)] if reads else [])]
        return kinds(check_resume, *whole, *further, execute=lambda job: run_of(*entries, job=job, **outcome))

    return check


@pytest.mark.parametrize(
    ("start", "first_step", "found"),
    [
        (3.0, (13, 0.05, 3.0, 4.0), []),
        (1.0, (13, 0.05, 3.0, 4.0), ["starting value"]),
        (2.5, (13, 0.05, 3.0, 4.0), ["starting value"]),
        (3.0, (11, 0.05, 3.0, 4.0), ["data"]),
        (3.0, (13, 0.1, 3.0, 4.0), ["learning rate"]),
        (3.0, (13, 0.05, 3.0, 4.3), ["update"]),
    ],
)
def test_a_resumed_run_is_held_to_the_uninterrupted_one(resume, start, first_step, found):
    assert resume(start, first_step) == (found, [])


@pytest.mark.parametrize(("first_step", "words"), [((99, 0.05, 3.1, 4.3), "rows"), ((13, 0.05, 3.1, 4.3), "random")])
def test_new_rows_or_random_numbers_end_the_comparison_with_a_note(resume, first_step, words):
    found, notes = resume(3.0, first_step)
    assert (found, words in notes[0]) == ([], True)


@pytest.mark.parametrize(
    ("first_step", "kind"),
    [((99, 0.05, 3.1, 4.3), "data"), ((13, 0.05, 3.1, 4.3), "loss"), ((13, 0.05, 3.0, 4.01), "update")],
)
def test_a_run_that_is_exact_must_resume_exactly(monkeypatch, resume, first_step, kind):
    monkeypatch.setattr(FinishedRun, "recording", Recording(intent=Intent(is_exact=True)))
    assert (resume(3.0, (13, 0.05, 3.0, 4.0)), resume(3.0, first_step)) == (([], []), ([kind], []))


def test_a_script_that_never_reads_its_checkpoint_needs_the_option(resume):
    with pytest.raises(NotApplicable, match="--resume"):
        resume(1.0, (11, 0.1, 5.0, 2.0), reads=False)


def test_a_file_of_settings_is_no_checkpoint(resume):
    settings = Entry("access", 0, 1, access=Access("renames", "/out/part", 3, 0, "/out/model.pt.json"))
    with pytest.raises(NotApplicable, match="--resume"):
        resume(1.0, (11, 0.1, 5.0, 2.0), reads=False, further=[settings])


def test_rows_that_repeat_after_a_cut_epoch_are_a_note(resume):
    found, notes = resume(3.0, (11, 0.05, 3.0, 4.0), further=[Entry("hurried", 0, 1)])
    assert (found, "rows of step 1" in notes[0]) == ([], True)


def test_a_trainer_whose_script_refuses_its_own_folder_has_no_finding(resume):
    with pytest.raises(NotApplicable, match="among its checkpoints"):
        further, failure = [Entry("checkpoint", 0, 2, text="/out")], Finding("crash", "ValueError")
        resume(1.0, (11, 0.1, 5.0, 2.0), reads=False, further=further, failure=failure)


def test_a_crash_while_resuming_is_a_finding(resume):
    assert resume(3.0, (13, 0.05, 3.0, 4.0), failure=Finding("crash", "KeyError", kind="KeyError"))[0] == ["KeyError"]


def evaluated(rank, rows, value=None, size=16):
    numbers = [] if value is None else [Reported("loss 1", "loss", value, 1e-4)]
    return Entry(
        "evaluated", rank, 4, evaluation=Evaluation("loader", size, list(rows), [[row] for row in rows], True, numbers)
    )


def metrics(*entries, plain=2.0, changed=9.0, reseeded=2.0, first_rank=7.0, together=2.0):
    def execute(job):
        replay = job.rehearsal.evaluation
        if any(len(batch) > 1 for batch in replay.batches):
            return run_of(evaluated(0, [], together))
        value = changed if replay.changes_weights else reseeded if replay.reseeds else plain
        return run_of(evaluated(0, [], first_rank if len(replay.batches) == 8 else value))

    alone = replace(JOB, replay=Replay("", 3, []))
    return kinds(evaluating.findings, *entries, execute=execute, alone=run_of(job=alone))


@pytest.mark.parametrize(
    ("value", "world", "found"),
    [
        (2.0, {}, []),
        (4.0, {}, ["loss"]),
        (4.0, {"changed": 2.0}, []),
        (4.0, {"reseeded": 2.5}, []),
        (4.0, {"first_rank": 4.0}, []),
    ],
    ids=["equal", "summed", "not of the weights", "random", "local"],
)
def test_a_reported_number_is_held_to_one_process(value, world, found):
    assert metrics(evaluated(0, range(0, 16, 2), value), evaluated(1, range(1, 16, 2)), **world)[0] == found


@pytest.mark.parametrize(
    ("value", "together", "found"), [(2.08, 1.5, []), (2.08, 1.99, ["loss"]), (2.2, 1.5, ["loss"])]
)
def test_other_batches_excuse_a_small_gap_however_far_they_move_the_number(value, together, found):
    readers = evaluated(0, range(0, 16, 2), value), evaluated(1, range(1, 16, 2))
    assert metrics(*readers, together=together)[0] == found


@pytest.mark.parametrize(("value", "plain", "found"), [(0.125, 0.0625, []), (2.2, 2.0, []), (4.0, 2.0, ["loss"])])
def test_16_bits_may_tip_a_few_rows(monkeypatch, value, plain, found):
    monkeypatch.setattr(FinishedRun, "recording", Recording(uses_16_bits=True))
    readers = evaluated(0, range(0, 16, 2), value), evaluated(1, range(1, 16, 2))
    assert metrics(*readers, plain=plain, reseeded=plain)[0] == found


def test_an_evaluation_counts_each_row_once_but_for_padding():
    assert metrics(evaluated(0, range(8), 2.0))[0] == ["rows"]
    assert metrics(evaluated(0, range(12), 2.0), evaluated(1, range(4, 16)))[0] == ["rows"]
    found, (note,) = metrics(evaluated(0, range(8), 2.0, 15), evaluated(1, [*range(8, 15), 0], size=15))
    assert (found, "counts 1 twice" in note) == ([], True)


def test_a_run_that_failed_after_its_evaluation_is_not_said_to_have_none():
    run = run_of(evaluated(0, range(16), 2.0), failure=Finding("crash", "boom"))
    with pytest.raises(NotApplicable, match="a run that failed"):
        evaluating.findings(Evidence(run, None, CASE.settings))


def rehearsed(*runs):
    left = list(runs)
    run = rehearsals.rehearse(JOB, lambda job: left.pop(0), lambda _: None)
    assert not left
    return run.failure and run.failure.message, run.outcome.obstacle


def test_a_crash_that_a_cut_may_have_caused_is_tried_with_all_rows():
    cut, crash = Entry("cut", 0, 3), {"failure": Finding("crash", "IndexError: 9"), "exit_status": 1}
    assert rehearsed(run_of(**crash)) == ("IndexError: 9", None)
    assert rehearsed(run_of(cut, **crash), run_of(**crash)) == ("IndexError: 9", None)
    assert rehearsed(run_of(cut, **crash), run_of()) == (None, None)
    assert "did not get that far" in rehearsed(run_of(cut, **crash), run_of(exit_status=None))[1]


def test_a_missing_file_after_training_is_an_obstacle_unless_a_race_explains_it():
    crash = {"failure": Finding("crash", "FileNotFoundError"), "cause": "outside", "exit_status": 1}
    failure, obstacle = rehearsed(run_of(**crash))
    assert (failure, "FileNotFoundError" in obstacle) == (None, True)
    assert rehearsed(run_of(use(0, "saves"), use(1, "reads"), **crash)) == ("FileNotFoundError", None)


def saved_model(values, prefix=""):
    """A run that has moved its weights `a` and `b` from 1 to 2, and has saved them with these values."""
    tensors = [
        SavedTensor(prefix + key, f"Net#0:{key}", [4], 4, 1e-7, value == 2, [value] * 2)
        for key, value in values.items()
    ]
    save = Save("/out/model.safetensors", len(tensors), tensors, shapes={each.key: [4] for each in tensors})
    digests = (
        Entry("weights", rank, step, weights={f"Net#0:{key}@": [value] * 2 for key in "ab"})
        for rank in (0, 1)
        for step, value in ((0, 1.0), (4, 2.0))
    )
    return [*digests, Entry("save", 0, 4, save=save)]


@pytest.mark.parametrize(
    ("own", "alone", "found"),
    [
        (saved_model({"a": 2, "b": 2}), None, []),
        (saved_model({"a": 2}), saved_model({"a": 2, "b": 2}), ["missing"]),
        (saved_model({"a": 2}), saved_model({"a": 2}), []),
        (saved_model({"a": 2, "b": 2}, "module."), saved_model({"a": 2, "b": 2}), ["missing"]),
        (saved_model({"a": 1, "b": 1}), saved_model({"a": 1.1, "b": 1.1}), ["untrained"]),
        (saved_model({"a": 1, "b": 1}), saved_model({"a": 1, "b": 1}), []),
    ],
    ids=["whole", "lacks one", "left out on purpose", "renamed", "stale average", "old on purpose"],
)
def test_a_doubtful_save_is_held_against_what_one_process_saves(own, alone, found):
    reference = run_of(job=replace(JOB, replay=Replay("", 3, [])))
    assert kinds(export.check, *own, execute=lambda job: run_of(*alone), alone=reference)[0] == found
