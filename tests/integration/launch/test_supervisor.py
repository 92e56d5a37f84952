"""Ranks and servers that die or hang: the case fails with the cause, and the session goes on."""

import json
from pathlib import Path

import pytest

from samestep.engine.results import exit_status
from samestep.launch.journals import is_running
from samestep.launch.supervisor import MAX_LOG_BYTES

MISHAPS = Path(__file__).parents[1] / "faults" / "mishaps.py"


def only_finding(samestep, function, **settings):
    result = samestep.run(trainer=f"{MISHAPS}:{function}", **{"parallelism": "ddp", **settings})
    assert result.status == "failed", result.reason
    (finding,) = result.findings
    return finding, result.logs


def test_the_first_real_error_is_shown_and_each_rank_keeps_its_log(samestep):
    finding, logs = only_finding(samestep, "raises")
    assert (finding.check, finding.message, finding.rank) == ("crash", "KeyError: 'the real cause'", 1)
    assert finding.source == 'raise KeyError("the real cause")'
    assert "last words of rank 1" in (logs / "rank-1.log").read_text()
    assert "last words" not in (logs / "rank-0.log").read_text()


def test_a_rank_that_dies_is_blamed_and_not_its_peer(samestep):
    finding, _ = only_finding(samestep, "segfaults")
    assert (finding.check, finding.message) == ("crash", "rank 1 was killed by SIGSEGV")
    assert "mishaps.py" in finding.location


def test_a_rank_that_is_killed_from_outside_is_named_and_is_no_finding(samestep):
    result = samestep.run(trainer=f"{MISHAPS}:killed", parallelism="ddp")
    assert (exit_status([result]), result.findings) == (3, [])
    assert "rank 1 was killed by SIGKILL" in result.reason


def test_a_hang_ends_at_the_timeout_with_the_line_of_each_rank(samestep):
    finding, logs = only_finding(samestep, "hangs", timeout=3)
    assert finding.check == "timeout"
    assert [label for label, text in finding.details if "mishaps.py" in text] == ["rank 0", "rank 1"]
    pids = {json.loads(line)["pid"] for line in (logs / "events.jsonl").read_text().splitlines()}
    assert len(pids) == 2 and not any(map(is_running, pids))


@pytest.mark.parametrize(
    ("function", "kind"), [("gathers_unequal_shapes", "shape mismatch"), ("leaves_early", "rank left")]
)
def test_ranks_that_disagree_on_a_collective_are_reported_with_their_lines(samestep, function, kind):
    finding, _ = only_finding(samestep, function)
    assert finding.signature == f"collectives:{kind}"
    assert [label for label, text in finding.details if "mishaps.py" in text] == ["rank 0", "rank 1"]


@pytest.mark.long
def test_a_rank_that_prints_without_end_cannot_fill_the_disk(samestep):
    finding, logs = only_finding(samestep, "floods", parallelism="single", timeout=2)
    assert finding.check == "timeout"
    assert 0 < (logs / "rank-0.log").stat().st_size <= MAX_LOG_BYTES


def test_the_session_outlives_its_fork_server(samestep):
    result = samestep.run(trainer=f"{MISHAPS}:kills_its_server")
    assert (exit_status([result]), result.findings) == (3, [])
    assert "the fork server was killed" in result.reason
    samestep.check(trainer="causal_lm")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [({"weight_decy": 0.1}, "did you mean 'weight_decay'"), ({"lr_scheduler_type": "cosinee"}, "refuses lr_scheduler")],
)
def test_a_wrong_trainer_argument_is_a_wrong_call_and_not_a_finding(samestep, arguments, words):
    result = samestep.run(trainer_args=arguments)
    assert (result.status, exit_status([result])) == ("error", 2)
    assert words in result.reason


def test_a_full_disk_is_an_error_and_not_a_finding(samestep):
    result = samestep.run(trainer=f"{MISHAPS}:finds_the_disk_full", parallelism="ddp")
    assert (result.status, exit_status([result])) == ("error", 3)
    assert "No space left on device" in result.reason
