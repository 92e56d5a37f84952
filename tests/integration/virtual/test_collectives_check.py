"""The collectives check, on made-up journals."""

import os
import subprocess
import sys

import pytest

from samestep.launch.collectives import Journal, check
from samestep.launch.journals import JournalWatch
from samestep.records import codec
from samestep.records.collective import JOURNAL_SUFFIX, Collective, Member


def call(kind="all_reduce", shape=(2, 3), dtype="float32", line=1, **fields):
    fields = {"group": "0", "ranks": (0, 1), "shapes": (shape,), **fields}
    return Collective(kind, dtypes=(dtype,), locations=(f"train.py:{line}",), **fields)


def exchange(sends, receives):
    return call("all_to_all", shapes=(), sends=sends, receives=receives)


def findings(*calls_by_rank, exited=None):
    journals = {rank: Journal(Member("world", rank, 0)) for rank in range(len(calls_by_rank))}
    for rank, calls in enumerate(calls_by_rank):
        for each in calls:
            journals[rank].add(each)
    return check(journals, exited or {})


@pytest.mark.parametrize(
    ("first", "second", "kind"),
    [
        (call(), call("broadcast", root=0), "kind mismatch"),
        (call(), call(shape=(2, 4)), "shape mismatch"),
        (call(), call(shape=(3, 2)), "shape mismatch"),
        (call(), call(dtype="bfloat16"), "dtype mismatch"),
        (call("broadcast", root=0), call("broadcast", root=1), "root mismatch"),
        (call(reduction="SUM"), call(reduction="MAX"), "reduction mismatch"),
        (exchange((1, 2), (1, 3)), exchange((3, 1), (4, 1)), "shape mismatch"),
        (call("send", peer=1), call("recv", shape=(5,), peer=0), "shape mismatch"),
        (call(blocking=True), call(group="1", blocking=True), "order mismatch"),
    ],
)
def test_a_disagreement_is_named(first, second, kind):
    (finding,) = findings([call(), first], [call(), second])
    assert (finding.check, finding.kind) == ("collectives", kind)
    assert [label for label, _ in finding.details] == ["rank 0", "rank 1"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        pytest.param([call(), call()], [call()], id="one rank is ahead"),
        pytest.param([call()], [call(shape=(6,))], id="a flat buffer"),
        pytest.param([call(shape=())], [call(shape=(1,))], id="an axis of length one"),
        pytest.param([exchange((1, 2), (1, 3))], [exchange((3, 1), (2, 1))], id="an uneven exchange"),
        pytest.param([call()], [call(group="1")], id="asynchronous calls in two groups"),
        pytest.param([call("send", peer=1), call()], [call(), call("recv", peer=0)], id="a message in flight"),
        pytest.param([call(group="1", ranks=(0,)), call()], [call()], id="a group of its own"),
    ],
)
def test_lawful_differences_pass(first, second):
    assert findings(first, second) == []


def test_each_rank_gets_its_own_line():
    (finding,) = findings([call(line=10)], [call(shape=(2, 4), line=20)])
    assert finding.location == "train.py:10"
    assert finding.details == (
        ("rank 0", "all_reduce(float32 [2, 3]) at train.py:10"),
        ("rank 1", "all_reduce(float32 [2, 4]) at train.py:20"),
    )


def test_leaving_is_a_fault_only_while_another_rank_waits():
    assert findings([call()], [call()], exited={1: None}) == []
    assert findings([call("send", peer=1)], [], exited={0: None}) == []
    (finding,) = findings([call(), call(line=9)], [call(line=5)], exited={1: "ran to its end"})
    assert finding.message == "rank 1 exited while rank 0 waits for it in all_reduce(float32 [2, 3])"
    assert finding.details[1] == ("rank 1", "ran to its end, after all_reduce(float32 [2, 3]) at train.py:5")


def append(folder, world, rank, text):
    with (folder / f"{world}-{rank}{JOURNAL_SUFFIX}").open("a") as file:
        file.write(text)


def lines(*records):
    return "".join(f"{codec.dumps(record)}\n" for record in records)


def test_the_watch_waits_for_whole_lines_and_keeps_worlds_apart(tmp_path):
    watch = JournalWatch(tmp_path)
    append(tmp_path, "a", 0, lines(Member("a", 0, os.getpid()), call(), call()))
    append(tmp_path, "a", 1, lines(Member("a", 1, os.getpid()), call()))
    append(tmp_path, "b", 1, lines(Member("b", 1, os.getpid()), call("barrier")))
    odd = lines(call(dtype="int64"))
    append(tmp_path, "a", 1, odd[:20])
    assert watch.poll() == []
    append(tmp_path, "a", 1, odd[20:])
    assert [finding.kind for finding in watch.poll()] == ["dtype mismatch"]


def test_the_watch_sees_a_process_end(tmp_path):
    watch = JournalWatch(tmp_path)
    with subprocess.Popen([sys.executable, "-c", "import sys; sys.stdin.read()"], stdin=subprocess.PIPE) as leaver:
        append(tmp_path, "a", 0, lines(Member("a", 0, os.getpid()), call()))
        append(tmp_path, "a", 1, lines(Member("a", 1, leaver.pid)))
        assert watch.poll() == []
    assert [finding.kind for finding in watch.poll()] == ["rank left"]
