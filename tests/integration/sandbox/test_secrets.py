"""No secret is shown or stored, even by a run that is killed before it can tidy up."""

import contextlib
import json
import signal
import time
from pathlib import Path

import psutil
import pytest

from samestep.launch.journals import is_running
from support.machines import BOTH_MECHANISMS, LINUX_ONLY, on

pytestmark = LINUX_ONLY

SECRETS = ("MADEUPargument", "MADEUPspaced", "MADEUPscenario", "MADEUPexported", "MADEUPinherited", "MADEUP" * 6)


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return result


def write_leaky_scenario(machine, ending):
    script = f"import os, sys, time; print(sys.argv, dict(os.environ), 'hf_' + 'MADEUP' * 6); {ending}"
    machine.write("train.py", text=script)
    wrapper = "export AWS_SECRET_ACCESS_KEY=MADEUPexported; echo $AWS_SECRET_ACCESS_KEY; env > saved\n"
    machine.write("train.sh", text=wrapper + 'python train.py "$@"')
    command = "bash train.sh --hub_token=MADEUPargument --api-key MADEUPspaced"
    machine.write("s.yaml", text=json.dumps({"command": command, "env": {"OPENAI_API_KEY": "MADEUPscenario"}}))
    machine.cache = machine.folder / "cache"
    reports = [f"--{kind}={machine.folder}/report.{kind}" for kind in ("html", "markdown", "junit")]
    return ["run", "s.yaml", *reports]


def leaks(machine, *texts):
    files = [file for file in machine.folder.rglob("*") if machine.world not in file.parents and file.is_file()]
    contents = [*(("output", text.encode()) for text in texts), *((file, file.read_bytes()) for file in files)]
    return [(place, secret) for place, content in contents for secret in SECRETS if secret.encode() in content]


def test_a_secret_that_only_a_shell_or_a_running_script_knows_is_masked(machine):
    script = "import os, time; key = os.environ['MY_API_KEY'] = 'MADE' + 'UPscenario'; print(key); time.sleep(60)"
    machine.write("train.sh", text=f'set -x; DB_PASSWORD=MADEUPexported; echo me:$DB_PASSWORD; python -c "{script}"')
    machine.cache = machine.folder / "cache"
    done = machine.check("bash", "train.sh", options=["--timeout=1"])
    assert ("\nme:***\n" in done.log, done.log.endswith("\n***\n"), leaks(machine, done.out)) == (True, True, [])


def test_no_secret_is_shown_or_stored(machine):
    ending = "raise ValueError(os.environ['AWS_SECRET_ACCESS_KEY'], len(sys.argv[-1]))"
    done = machine.run(*write_leaky_scenario(machine, ending), env={"WANDB_API_KEY": "MADEUPinherited"})
    assert "ValueError: ('***', 12)" in done.case["reason"]
    assert "'WANDB_API_KEY': '***'" in done.log
    assert leaks(machine, done.out) == []


@on(BOTH_MECHANISMS)
@pytest.mark.parametrize("delay", [None, *(pytest.param(n / 10, marks=pytest.mark.long) for n in range(5, 20))])
def test_sigkill_leaves_no_process_no_mount_and_no_secret(machine, delay):
    mounts = Path("/proc/self/mountinfo").read_text()
    command = machine.start(*write_leaky_scenario(machine, "open('running', 'w'); time.sleep(600)"))
    family = set()

    def has_begun():
        with contextlib.suppress(psutil.Error, OSError):
            family.update(psutil.Process(command.pid).children(recursive=True))
            return delay is None and list(machine.cache.glob(f"runs/*/scratch/files{machine.project}/running"))

    assert wait_until(has_begun, delay or 60) or delay
    command.send_signal(signal.SIGKILL)
    out = command.communicate()[0]
    assert wait_until(lambda: not any(is_running(process.pid) for process in family), 15)
    assert wait_until(lambda: not list(machine.cache.glob("runs/*/scratch")), 15)
    assert (Path("/proc/self/mountinfo").read_text(), leaks(machine, out)) == (mounts, [])
