import json
import os
import signal
import subprocess
import sys
import types

import pytest

from samestep.stacks.provider import StackChoice, StackProvider
from samestep.stacks.recipe import DEFAULT

pytest_plugins = ["pytester", "support.gpus", "support.reports"]

# A shell starts background jobs with Ctrl-C ignored, which the processes that tests interrupt would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def default_stack():
    """The pinned default stack, built on first use."""
    return StackProvider().get(StackChoice(DEFAULT.packages))


@pytest.fixture
def cli(tmp_path):
    """Runs the real command in the test's own folder. `report` is its JSON, if it wrote any."""

    def run(command, *arguments, env=None):
        report = tmp_path / "report.json"
        report.unlink(missing_ok=True)
        done = subprocess.run(
            [sys.executable, "-m", "samestep", command, "--json", report, *map(str, arguments)],
            cwd=tmp_path,
            env={**os.environ, **(env or {})},
            capture_output=True,
            text=True,
            timeout=3000,
        )
        written = json.loads(report.read_text()) if report.exists() else None
        return types.SimpleNamespace(status=done.returncode, out=done.stdout, err=done.stderr, report=written)

    return run
