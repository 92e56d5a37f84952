"""Sets up .venv and runs a task: `python3 dev.py smoke|unit|test|long|lint [ARGUMENT...]`. Needs only Python 3.10+.

`python3 dev.py gpu` checks samestep on real GPUs, with the torch of the Python that runs it. It installs nothing.
"""

from __future__ import annotations

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"

LINT = [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"]]
PYTEST = ["pytest", "-n", "2", "--dist", "loadfile"]
#: Further arguments go to a task's last command.
TASKS = {
    "smoke": [["samestep", "run"]],
    "unit": [["pytest", "tests/unit"]],
    "test": [*LINT, PYTEST],
    "long": [[*PYTEST, "-m", "long"]],
    "lint": LINT,
}


def set_up() -> None:
    stamp = VENV / "installed"
    wanted = hashlib.sha256(bytes(ROOT) + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if stamp.is_file() and stamp.read_text() == wanted:
        return
    print("Installing samestep into .venv", flush=True)
    if not (VENV / "bin" / "pip").exists():
        venv.create(VENV, with_pip=True, symlinks=True)
    run(["pip", "install", "--quiet", "--editable", ".[dev]"])
    stamp.write_text(wanted)


def run(command: list[str]) -> None:
    status = subprocess.run([PYTHON, "-m", *command], cwd=ROOT, check=False).returncode
    if status:
        sys.exit(status)


def check_on_gpus(arguments: list[str]) -> None:
    """A machine with GPUs often has no network, so samestep runs from .venv if that is set up, and else from here."""
    controller = PYTHON if (VENV / "installed").is_file() else Path(sys.executable)
    search_path = os.pathsep.join(filter(None, [str(ROOT / "harness"), os.environ.get("PYTHONPATH")]))
    command = [str(controller), str(ROOT / "conformance" / "hardware.py"), "--python", sys.executable, *arguments]
    os.execve(controller, command, {**os.environ, "PYTHONPATH": search_path})


def main(arguments: list[str]) -> None:
    if arguments[:1] == ["gpu"]:
        check_on_gpus(arguments[1:])
    if not arguments or arguments[0] not in TASKS:
        sys.exit(__doc__)
    set_up()
    *first, last = TASKS[arguments[0]]
    for command in (*first, last + arguments[1:]):
        run(command)


if __name__ == "__main__":
    main(sys.argv[1:])
