"""However samestep is stopped, its ranks end, its leases are free and its finished results are kept."""

import contextlib
import fcntl
import functools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

from samestep.host.cache import cache_root
from samestep.launch.journals import is_running

MISHAPS = Path(__file__).parents[1] / "faults" / "mishaps.py"
GALLERY = Path(__file__).parents[3] / "examples/gallery"
#: The subcommands that take a training command, each with the options for its reports.
SUBCOMMANDS = {"check": ["--json=r.json", "--junit=r.xml"], "explain": ["--json=r.json"]}
#: Trains, unless it has so many ranks. It then waits for a child that has left its session.
STALLING = """
import os, runpy, subprocess
if int(os.environ["WORLD_SIZE"]) == {ranks}:
    subprocess.run(["sleep", "600"], start_new_session=True)
runpy.run_path({gallery!r} + "/healthy/ddp_accumulation.py")
"""
STRAYS = {"RANK": "5", "WORLD_SIZE": "9", "MASTER_PORT": "1", "ACCELERATE_USE_CPU": "true"}
QUICK = {("warm", "SIGINT"), ("warm", "SIGKILL")}
STOPS = [
    pytest.param(launcher, stop, marks=[] if (launcher, stop.name) in QUICK else pytest.mark.long)
    for launcher in ("warm", "accelerate", "torchrun", "deepspeed")
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)
]


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
    return condition()


def is_free(lease):
    with lease.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


@pytest.fixture
def hanging(default_stack, tmp_path):
    """Starts a command on a scenario whose second case hangs, with a cache of its own, and gives it with its family."""
    (tmp_path / "s.yaml").write_text(
        f"include:\n- {{trainer: '{MISHAPS}:ends_at_once'}}\n"
        f"- {{trainer: '{MISHAPS}:announces_and_hangs', parallelism: ddp}}\n"
    )
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/stacks").symlink_to(cache_root() / "stacks")
    started = []

    def start(*arguments):
        own = {"ANNOUNCE_IN": str(tmp_path), "SAMESTEP_CACHE": str(tmp_path / "cache")}
        command = subprocess.Popen(
            [sys.executable, "-m", *arguments], cwd=tmp_path, env={**os.environ, **STRAYS, **own}
        )
        started.append(command)
        assert wait_until(lambda: sum(f.read_text().endswith("\n") for f in tmp_path.glob("*.pids")) == 2, 300)
        family = psutil.Process(command.pid).children(recursive=True)
        announced = {int(pid) for file in tmp_path.glob("*.pids") for pid in file.read_text().split()}
        assert announced <= {process.pid for process in family}
        listening = {c.laddr.ip for process in family for c in process.net_connections() if c.status == "LISTEN"}
        assert listening == {"127.0.0.1"}
        assert not all(map(is_free, (tmp_path / "cache/leases").iterdir()))
        return command, family

    yield start
    for command in started:
        command.kill()
        command.wait()


def assert_nothing_is_left(family, folder):
    assert wait_until(lambda: not any(is_running(process.pid) for process in family), 10)
    assert wait_until(lambda: all(map(is_free, (folder / "cache/leases").iterdir())), 5)


@pytest.mark.parametrize(("launcher", "stop"), STOPS)
def test_stopping_the_command(hanging, tmp_path, launcher, stop):
    command, family = hanging("samestep", "run", "s.yaml", "-j1", "--launcher", launcher, "--json", "report.json")
    command.send_signal(stop)
    assert_nothing_is_left(family, tmp_path)
    assert command.wait(10) == (-signal.SIGKILL if stop == signal.SIGKILL else 130)
    report = json.loads((tmp_path / "report.json").read_text())
    assert ([case["id"] for case in report["cases"]], report["selected"]) == (["ends_at_once-single"], 2)


@pytest.mark.parametrize(
    ("launcher", "stop"),
    [
        pytest.param(*row.values, marks=[] if row.values == ("warm", signal.SIGKILL) else pytest.mark.long)
        for row in STOPS
    ],
)
def test_stopping_an_xdist_worker(hanging, tmp_path, launcher, stop):
    options = ["-n1", "--max-worker-restart=0", "-k", "hangs", f"--samestep-launcher={launcher}"]
    command, family = hanging("pytest", "s.yaml", *options)
    (worker,) = psutil.Process(command.pid).children()
    worker.send_signal(stop)
    assert_nothing_is_left([process for process in family if process != worker], tmp_path)
    assert command.wait(30) != 0


@pytest.mark.long
def test_an_early_interruption_invents_no_result_and_keeps_no_old_one(default_stack, tmp_path):
    (tmp_path / "report.json").write_text('{"schema": 1, "shard": null, "selected": 1, "cases": ["old"]}')
    arguments = ["run", "-k", "dpo", "-j2", "--no-cache", "--json", "report.json"]
    with subprocess.Popen(
        [sys.executable, "-m", "samestep", *arguments], cwd=tmp_path, stdout=subprocess.PIPE
    ) as command:
        while not command.stdout.readline().startswith(b"importing"):
            assert command.poll() is None
        command.terminate()
        assert command.wait(30) == 130
    assert json.loads((tmp_path / "report.json").read_text())["cases"] == []


@pytest.mark.long
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL], ids=lambda s: s.name)
@pytest.mark.parametrize("stage", ["run", "replay"])
@pytest.mark.parametrize("subcommand", SUBCOMMANDS)
def test_stopping_a_check(default_stack, tmp_path, subcommand, stage, stop):
    (tmp_path / "train.py").write_text(STALLING.format(ranks=2 if stage == "run" else 1, gallery=str(GALLERY)))
    (tmp_path / "r.json").write_text('{"schema": 1, "shard": null, "selected": 1, "cases": [{"status": "passed"}]}')
    options = ["--gpus=2", f"--python={default_stack.python}", *SUBCOMMANDS[subcommand]]
    call = [
        sys.executable,
        "-m",
        "samestep",
        subcommand,
        *options,
        "--",
        "torchrun",
        "--nproc-per-node={gpus}",
        "train.py",
    ]
    environment = {**os.environ, "SAMESTEP_CACHE": str(tmp_path / "cache")}
    # Under nohup, samestep rightly goes on ignoring SIGHUP.
    heed_hangups = functools.partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)
    with subprocess.Popen(call, cwd=tmp_path, env=environment, preexec_fn=heed_hangups) as command:
        try:
            family = wait_until(lambda: stalled_family(command), 120)
            assert family
            command.send_signal(stop)
            assert command.wait(20) == (-signal.SIGKILL if stop == signal.SIGKILL else 130)
        finally:
            command.kill()
    assert_nothing_is_left(family, tmp_path)
    if subcommand == "explain":
        assert [file.name for file in (*tmp_path.glob("r.*"), *tmp_path.glob("explanation/*"))] == ["explanation.json"]
        assert "unfinished" in (tmp_path / "explanation/explanation.json").read_text()
        return
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["cases"], report["selected"]) == ([], 1)
    assert ElementTree.parse(tmp_path / "r.xml").find("testsuite").get("errors") == "1"
    assert subprocess.run([sys.executable, "-m", "samestep", "report", "r.json"], cwd=tmp_path).returncode == 3


def stalled_family(command):
    """Every descendant of the command, once one of them has begun to sleep."""
    family = psutil.Process(command.pid).children(recursive=True)
    with contextlib.suppress(psutil.Error):
        return family if any(process.name() == "sleep" for process in family) else None
