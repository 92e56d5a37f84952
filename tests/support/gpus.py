"""A machine with real GPUs, as far as it goes without one: nvidia-smi is a script, and virtual devices pose as real."""

import os
from pathlib import Path

import pytest

NVIDIA_SMI = """#!/bin/sh
case "$1" in
  -L) printf '{listing}' ;;
  *driver_version) echo {driver} ;;
  *compute_cap) echo {capability} ;;
esac
"""


@pytest.fixture
def install_gpus(tmp_path_factory, monkeypatch):
    """Give the machine GPUs. With `reachable=False` only nvidia-smi sees them. Returns the script's path."""

    def install(count, *, reachable=True, driver="580.65.06", capability="9.0", listing=None):
        script = tmp_path_factory.mktemp("driver") / "nvidia-smi"
        plain = "".join(f"GPU {index}: Test (UUID: GPU-{script.parent.name}-{index})\n" for index in range(count))
        script.write_text(NVIDIA_SMI.format(listing=listing or plain, driver=driver, capability=capability))
        script.chmod(0o755)
        search_path = filter(None, [str(Path(__file__).parent / "posing"), os.environ.get("PYTHONPATH")])
        monkeypatch.setenv("PATH", f"{script.parent}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(search_path))
        monkeypatch.setenv("POSING_GPUS", str(count * reachable))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        return script

    return install
