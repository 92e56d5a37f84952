"""Attaches samestep to a Python process that belongs to a command which samestep runs, and does nothing in any other.

`samestep.pth` imports this file in every process of a stack, whatever has become of PYTHONPATH. For any other Python,
`sitecustomize.py` beside it does. It runs on old Pythons too, and imports nothing that Python has not loaded already.
It is loaded before pytest, which would warn of that but for this mark: PYTEST_DONT_REWRITE
"""

# ruff: noqa: PTH110, PTH123

import os
import site
import sys

_VARIABLE = "SAMESTEP_EXEC"


def _run_folder() -> str:
    """After `env -i`, the variable is still among those of the first process in the sandbox."""
    if _VARIABLE in os.environ:
        return os.environ[_VARIABLE]
    process = "self"
    try:
        while True:
            with open(f"/proc/{process}/status", "rb") as status:
                fields = dict(line.split(b":", 1) for line in status)
            if fields.get(b"NoNewPrivs", b"").strip() != b"1":  # every process in a sandbox has this set
                return ""
            with open(f"/proc/{process}/environ", "rb") as variables:
                for name, _, value in (entry.partition(b"=") for entry in variables.read().split(b"\0")):
                    if name == _VARIABLE.encode():
                        return os.fsdecode(value)
            process = fields[b"PPid"].strip().decode()
    except OSError:
        return ""


def attach() -> None:
    imports = f"{_FOLDER}/scratch/imports"
    # A process may be left over from a run that has ended, and a command may start any Python.
    if "samestep.worker.attach" in sys.modules or not os.path.exists(imports) or sys.version_info < (3, 10):
        return
    os.environ[_VARIABLE] = _FOLDER
    if os.readlink(imports) not in sys.path:  # noqa: PTH115
        sys.path.insert(0, os.readlink(imports))  # noqa: PTH115
    __import__("samestep.worker.attach", fromlist=["attach"]).attach()


def _attach_and_customize() -> None:
    """Python runs this when all .pth files have been read, and so every installed package can be found."""
    attach()
    _customize()


if _FOLDER := _run_folder():
    _customize = site.execsitecustomize
    site.execsitecustomize = _attach_and_customize
