"""Many cases in a row give steady verdicts and leave nothing behind."""

import contextlib
import os
import subprocess
import sys

import psutil
import pytest

from samestep.host.cache import cache_root

SCENARIO = f"""
matrix:
  trainer: [sft, dpo]
  parallelism: [ddp, fsdp1, fsdp2, zero2, zero3]
  seed: {list(range(20))}
steps: 2
"""


def processes_with(cache):
    """A process that was left behind is also what would hold a port."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("SAMESTEP_CACHE") == str(cache):
                yield process.cmdline()


@pytest.mark.long
def test_two_hundred_cases_under_xdist(default_stack, tmp_path):
    cache, temporary = tmp_path / "cache", tmp_path / "tmp"
    for folder in (cache, temporary):
        folder.mkdir()
    (cache / "stacks").symlink_to(cache_root() / "stacks")
    (tmp_path / "s.yaml").write_text(SCENARIO)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "s.yaml", "-n2", "-q", f"--basetemp={tmp_path / 'pytest'}"],
        cwd=tmp_path,
        env={**os.environ, "SAMESTEP_CACHE": str(cache), "TMPDIR": str(temporary)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "200 passed" in done.stdout) == (0, True), done.stdout
    assert list(processes_with(cache)) == []
    assert list(temporary.iterdir()) == []
    assert list(cache.glob("runs/*/scratch")) == []
