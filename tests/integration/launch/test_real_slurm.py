"""`samestep submit` on a one-node Slurm that the tests start. It takes root, and Slurm's and munge's programs."""

import contextlib
import ipaddress
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.long

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={folder}/munge.socket
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=ALL Default=YES
"""
SCENARIO = "trainer: sft\nmatrix:\n  parallelism: [ddp, device_map]\n"


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.5)


def output(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def cluster():
    if os.geteuid() or not all(map(shutil.which, ("munged", "slurmctld", "slurmd", "sbatch"))):
        pytest.skip("needs root, and Debian's slurmctld, slurmd, slurm-client and munge")
    host = socket.gethostname().partition(".")[0]
    if not ipaddress.ip_address(socket.gethostbyname(host)).is_loopback:
        pytest.skip("Slurm listens on the address of the host's name, which is not loopback here")
    with contextlib.ExitStack() as started:
        folder = Path(started.enter_context(tempfile.TemporaryDirectory()))  # short enough for sockets
        started.enter_context(pytest.MonkeyPatch.context()).setenv("SLURM_CONF", str(folder / "slurm.conf"))
        (folder / "slurm.conf").write_text(CONFIG.format(host=host, folder=folder, ports=[free_port(), free_port()]))
        (folder / "munge.key-file").write_bytes(os.urandom(128))
        (folder / "spool").mkdir()

        def start(*command):
            started.callback(started.enter_context(subprocess.Popen(command)).terminate)

        places = (f"--{name}={folder}/munge.{name}" for name in ("socket", "key-file", "pid-file", "seed-file"))
        start("munged", "--foreground", "--force", *places)
        wait_until((folder / "munge.socket").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        wait_until(lambda: output("sinfo", "--noheader", "--format=%t") == "idle")
        yield
        subprocess.run(["scancel", "--name=samestep"], check=True)
        wait_until(lambda: not output("squeue", "--noheader"))


def test_cases_come_back_with_their_verdicts(cluster, default_stack, cli, tmp_path):
    (tmp_path / "cases.yaml").write_text(SCENARIO)
    done = cli("submit", "cases.yaml", "--shards", 2, "--partition", "main", "--time", 10, "--devices", "virtual")
    verdicts = {case["id"]: [found["check"] for found in case["findings"]] for case in done.report["cases"]}
    assert (done.status, verdicts) == (1, {"sft-ddp": [], "sft-device_map": ["placement"]}), done.out
    assert [case["status"] for case in done.report["cases"]] == ["passed", "failed"]


@pytest.mark.parametrize(("stopped", "status"), [("samestep", 130), ("job", 3)])
def test_stopping_either_side_ends_the_other(cluster, default_stack, tmp_path, stopped, status):
    (tmp_path / "cases.yaml").write_text(SCENARIO)
    command = [sys.executable, "-m", "samestep", "submit", "cases.yaml", "--no-cache"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as waiter:
        wait_until(lambda: any("using" in log.read_text() for log in tmp_path.rglob("*.out")))
        if stopped == "job":
            subprocess.run(["scancel", output("squeue", "--noheader", "--format=%i")], check=True)
        else:
            waiter.send_signal(signal.SIGINT)
        printed = waiter.communicate(timeout=120)[0]
    assert waiter.returncode == status
    assert ("CANCELLED" in printed) == (stopped == "job")
    wait_until(lambda: not output("squeue", "--noheader"))
