"""A cache folder that release 0.1.0 filled serves today's samestep."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from samestep.host.cache import cache_root

pytestmark = pytest.mark.long

RELEASE = "2509abd"


@pytest.fixture
def released_samestep(tmp_path):
    """Calls the command of the release, whose code comes from this repository's history."""
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=Path(__file__).parents[2])
    (code := tmp_path / "released").mkdir()
    subprocess.run(["tar", "-x", "-C", code], input=archive, check=True)

    def call(*arguments):
        environment = {**os.environ, "PYTHONPATH": str(code / "harness")}
        subprocess.run([sys.executable, "-m", "samestep", *arguments], cwd=tmp_path, env=environment, check=True)

    return call


def test_its_stacks_are_reused_and_its_runs_give_the_same_numbers(released_samestep, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    (tmp_path / "s.yaml").write_text("trainer: causal_lm\nparallelism: ddp\nsteps: 2\n")
    released_samestep("run", "s.yaml", "--json", "then.json")
    (then,) = json.loads((tmp_path / "then.json").read_text())["cases"]
    assert "checked" not in then, "the release's code did not run"
    built = {file: file.stat().st_mtime_ns for file in cache_root().glob("stacks/*/samestep-stack.json")}

    done = cli("run", "s.yaml", env={"PIP_NO_INDEX": "1"})
    (now,) = done.report["cases"]
    assert (done.status, now["versions"], now["curves"]) == (0, then["versions"], then["curves"])
    assert len(built) == 1
    assert {file: file.stat().st_mtime_ns for file in cache_root().glob("stacks/*/samestep-stack.json")} == built
    assert cli("run", "s.yaml", env={"PIP_NO_INDEX": "1"}).report["cases"][0]["cached"]
