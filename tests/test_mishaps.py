"""Ranks and servers that die or hang: the case fails with the cause, and nothing is left behind."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from samestep.launch.supervisor import MAX_LOG_BYTES

MISHAPS = Path(__file__).parent / "faults" / "mishaps.py"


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


@pytest.mark.parametrize(("function", "name"), [("killed", "SIGKILL"), ("segfaults", "SIGSEGV")])
def test_a_rank_that_dies_is_blamed_and_not_its_peer(samestep, function, name):
    finding, _ = only_finding(samestep, function)
    assert (finding.check, finding.message) == ("crash", f"rank 1 was killed by {name}")
    assert name == "SIGKILL" or "mishaps.py" in finding.location


def test_a_hang_ends_at_the_timeout_with_the_line_of_each_rank(samestep):
    finding, logs = only_finding(samestep, "hangs", timeout=3)
    assert finding.check == "timeout"
    assert [label for label, text in finding.details if "mishaps.py" in text] == ["rank 0", "rank 1"]
    assert not any(is_alive(int(file.read_text())) for file in logs.glob("*.pid"))


@pytest.mark.parametrize(
    ("function", "kind"), [("gathers_unequal_shapes", "shape mismatch"), ("leaves_early", "rank left")]
)
def test_ranks_that_disagree_on_a_collective_are_reported_with_their_lines(samestep, function, kind):
    finding, _ = only_finding(samestep, function)
    assert finding.signature == f"collectives:{kind}"
    assert [label for label, text in finding.details if "mishaps.py" in text] == ["rank 0", "rank 1"]


def test_a_rank_that_prints_without_end_cannot_fill_the_disk(samestep):
    finding, logs = only_finding(samestep, "floods", parallelism="single", timeout=2)
    assert finding.check == "timeout"
    assert 0 < (logs / "rank-0.log").stat().st_size <= MAX_LOG_BYTES


def test_the_session_outlives_its_fork_server(samestep):
    finding, _ = only_finding(samestep, "kills_its_server", parallelism="single")
    assert "the fork server died" in finding.message
    samestep.check(trainer="causal_lm")


def test_a_misspelt_trainer_argument_is_an_error_and_not_a_finding(samestep):
    result = samestep.run(trainer_args={"weight_decy": 0.1})
    assert result.status == "error"
    assert "did you mean 'weight_decay'" in result.reason


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
    return condition()


STOPS = [
    pytest.param(launcher, stop, marks=[] if (launcher, stop.name) in quick else pytest.mark.long)
    for quick in [{("warm", "SIGINT"), ("warm", "SIGKILL"), ("torchrun", "SIGKILL")}]
    for launcher in ("warm", "accelerate", "torchrun", "deepspeed")
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)
]


@pytest.mark.parametrize(("launcher", "stop"), STOPS)
def test_nothing_outlives_the_command_or_listens_beyond_loopback(default_stack, tmp_path, launcher, stop):
    scenario = tmp_path / "s.yaml"
    scenario.write_text(f"trainer: {MISHAPS}:announces_and_hangs\nparallelism: ddp\n")
    strays = {"RANK": "5", "WORLD_SIZE": "9", "MASTER_PORT": "1", "ACCELERATE_USE_CPU": "true"}
    command = subprocess.Popen(
        [sys.executable, "-m", "samestep", "run", scenario, "--launcher", launcher],
        env={**os.environ, **strays, "ANNOUNCE_IN": str(tmp_path)},
    )
    try:
        assert wait_until(lambda: sum(f.read_text().endswith("\n") for f in tmp_path.glob("*.pids")) == 2, 300)
        family = psutil.Process(command.pid).children(recursive=True)
        announced = {int(pid) for file in tmp_path.glob("*.pids") for pid in file.read_text().split()}
        assert announced <= {process.pid for process in family}
        listening = {c.laddr.ip for process in family for c in process.net_connections() if c.status == "LISTEN"}
        assert listening == {"127.0.0.1"}
        command.send_signal(stop)
        assert wait_until(lambda: not any(is_alive(process.pid) for process in family), 10)
        assert command.wait(10) == (-signal.SIGKILL if stop == signal.SIGKILL else 130)
    finally:
        command.kill()
        command.wait()
