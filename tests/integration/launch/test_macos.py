"""What differs on a Mac, as far as Linux can simulate it."""

import os
import subprocess
import sys
import time
import types

import psutil
import pytest

import samestep
from samestep.host import process
from samestep.launch import execution
from samestep.launch.environment import worker_environment
from samestep.launch.journals import is_running

#: Leaves a child behind, in a session of its own like a worker of torchrun, or in the same one and at once.
ABANDONING = """
import subprocess, sys, time
own_session = sys.argv[1] == "True"
print(subprocess.Popen(["sleep", "100"], start_new_session=own_session, stdout=subprocess.DEVNULL).pid, flush=True)
time.sleep(1.5 * own_session)
"""
WITH_MPS = """
import torch
torch._C._has_mps, torch._C._mps_is_available = True, lambda: True
torch.backends.mps.is_available.cache_clear()
assert torch.backends.mps.is_available()
from samestep import virtual
virtual.install(2)
import accelerate
print(accelerate.PartialState().device.type, torch.backends.mps.is_built(), torch.mps.device_count())
"""


@pytest.mark.parametrize("own_session", [True, False])
def test_the_keeper_ends_orphans_that_it_cannot_adopt(monkeypatch, own_session):
    as_on_a_mac = process._START_KEEPER.replace(
        "runpy.run_path", "import psutil; sys.platform = 'darwin'; runpy.run_path"
    )
    monkeypatch.setattr(process, "_START_KEEPER", as_on_a_mac)
    kept = process.KeptProcess([sys.executable, "-c", ABANDONING, str(own_session)], os.environ, stdout=subprocess.PIPE)
    orphan = int(kept.popen.stdout.readline())
    started = time.monotonic()
    try:
        assert (kept.popen.wait(30), is_running(orphan)) == (0, False)
    finally:
        kept.stop()
        if is_running(orphan) and time.monotonic() - started < 90:
            psutil.Process(orphan).kill()


@pytest.mark.long
def test_libraries_do_not_find_the_macs_own_gpu(default_stack):
    environment = worker_environment(default_stack, "virtual")
    found = subprocess.check_output([default_stack.python, "-c", WITH_MPS], env=environment, text=True)
    assert found.split() == ["cuda", "False", "0"]


@pytest.mark.long
def test_ranks_are_started_without_a_fork(default_stack, monkeypatch, tmp_path):
    monkeypatch.setattr(execution, "sys", types.SimpleNamespace(platform="darwin"))
    (tmp_path / "own.py").write_text("import sys\ndef go(run):\n    raise KeyError(sys.orig_argv[-2])\n")
    options = samestep.Options.parse(python=str(default_stack.python))
    result = samestep.run(trainer=f"{tmp_path}/own.py:go", options=options)
    assert result.findings[0].message == "KeyError: 'samestep.worker.rank'"
