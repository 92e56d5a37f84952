"""samestep as users install it, away from its checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_smoke_and_collects_a_scenario(tmp_path, source):
    def call(program, *arguments):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run([program, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    programs = tmp_path / "env/bin"
    call(sys.executable, "-m", "venv", "env")
    if source == "wheel":
        call(programs / "pip", "wheel", "--no-deps", ROOT)
    call(programs / "pip", "install", next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}"))
    assert "11 passed" in call(programs / "samestep", "run", "--html", "report.html")
    (tmp_path / "mine.yaml").write_text("matrix:\n  trainer: [sft, dpo]\n")
    assert "mine.yaml::dpo-single" in call(programs / "pytest", "--collect-only", "-q")
