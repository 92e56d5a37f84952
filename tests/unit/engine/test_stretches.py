"""The timeline of a rehearsal, from made-up entries and journals."""

import itertools
from pathlib import Path

import pytest

from samestep.checks.files import races
from samestep.checks.run import FinishedRun
from samestep.checks.timeline import Timeline
from samestep.engine.jobs import job_for
from samestep.engine.stretches import stretches_of
from samestep.records import codec
from samestep.records.collective import JOURNAL_SUFFIX, Collective, Member
from samestep.records.events import Outcome
from samestep.records.finding import Finding
from samestep.records.job import RunFolder
from samestep.records.timeline import Access, Entry
from samestep.scenario.load import make_case

JOB = job_for(make_case({"command": ["train"], "gpus": 2}, Path("/project")), "virtual")
STEPS = "all_reduce step all_reduce step "


@pytest.fixture
def drawn(tmp_path):
    """Each rank has a script of words. One rank runs long after the other, which must not matter."""

    def draw(*scripts, failure=None):
        folder, entries, clock = RunFolder(tmp_path), [], itertools.count(1.0)
        folder.journals.mkdir()
        for rank, script in enumerate(scripts):
            lines, step = [Member("w", rank, rank), Collective("init", "world", (0, 1), time=0.0)], 0
            for word, time in zip(script.split(), clock, strict=False):
                action, _, path = word.partition(":")
                if word == "step":
                    entries.append(Entry("update", rank, step := step + 1, time=time))
                elif path:
                    access = Access(action, f"/project/{path}", len(lines), 0)
                    entries.append(Entry("access", rank, step, location=f"{word}.py", access=access, time=time))
                else:
                    lines.append(Collective(word, "0", (0, 1), locations=("lib.py:1", "/project/t.py:9"), time=time))
            (folder.journals / f"{rank}{JOURNAL_SUFFIX}").write_text(
                "".join(f"{codec.dumps(x)}\n" for x in lines) + "{"
            )
        run = FinishedRun(JOB, folder, [], [], Outcome(failure), timeline=Timeline(entries))
        return stretches_of(run, list(races(run.timeline)), has_exited=not failure)

    return draw


def words(stretch):
    return [
        [" ".join(filter(None, ["!" if m.is_fault else "", m.kind, m.subject, str(m.steps or "")])) for m in own]
        for own in stretch.moments
    ]


def test_steps_are_joined_and_a_barrier_parts_a_save_from_a_read(drawn):
    stretches = drawn(STEPS + "barrier saves:a barrier", STEPS + "barrier barrier reads:a reads:missing")
    assert list(map(words, stretches)) == [
        [["steps (1, 2)"], ["steps (1, 2)"]],
        [["saves a"], []],
        [["exit"], ["reads a", "exit"]],
    ]


def test_a_race_lies_in_one_stretch_however_many_files_it_has(drawn):
    *_, last = drawn(STEPS + "barrier writes:b writes:c writes:d writes:e writes:f saves:a", STEPS + "barrier reads:a")
    assert [own[-3:] for own in words(last)] == [["more_files", "! saves a", "exit"], ["! reads a", "exit"]]


@pytest.mark.parametrize(
    ("further", "failure", "ends"),
    [
        ("", Finding("collectives", "rank 1 exited"), ["! waits barrier", "! absent"]),
        ("broadcast step", Finding("collectives", "mismatch"), ["! waits barrier", "! waits broadcast"]),
        ("", Finding("timeout", "", details=(("rank 1", "at t.py:3"),)), ["! waits barrier", "! hangs at t.py:3"]),
        ("", Finding("crash", "KeyError", rank=1), ["waits barrier", "! crashes KeyError"]),
    ],
    ids=["departure", "mismatch", "hang", "crash"],
)
def test_each_rank_ends_where_it_was_stuck(drawn, further, failure, ends):
    *_, last = drawn(STEPS + "barrier", STEPS + further, failure=failure)
    assert ([own[-1] for own in words(last)], last.moments[0][-1].location) == (ends, "t.py:9")


def test_a_long_run_keeps_its_start_its_end_and_its_fault(drawn):
    saving, idle = "barrier saves:a " * 20, "barrier " * 20
    stretches = drawn(f"{saving} barrier saves:b {saving}", f"{idle} barrier reads:b {idle}")
    assert [(each.left_out, each.has_fault) for each in stretches[7:10]] == [(0, False), (12, True), (12, False)]
    assert len(stretches) == 17
