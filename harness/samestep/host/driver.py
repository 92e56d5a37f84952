"""What the NVIDIA driver says about the machine."""

from __future__ import annotations

import functools
import os
import re
import subprocess

#: The least compute capability of CUDA 13, and of torch's builds for CUDA 12.8.
_TURING = (7, 5)


def nvidia_smi(*arguments: str) -> tuple[str, str | None]:
    """Return what nvidia-smi printed and, if it is installed and failed, why."""
    return _ask(arguments, os.environ.get("PATH"))


def driver_series() -> str:
    """Return the first number of the driver's version, such as 580, which decides the CUDA builds that run on it."""
    return nvidia_smi("--query-gpu=driver_version", "--format=csv,noheader")[0].partition(".")[0].strip()


def torch_backend() -> str:
    """Return uv's name for the build of torch that suits the GPUs. Its own `auto` looks at the driver alone."""
    listed = nvidia_smi("--query-gpu=compute_cap", "--format=csv,noheader")[0]
    capabilities = [(int(major), int(minor)) for major, minor in re.findall(r"^(\d+)\.(\d+)$", listed, re.MULTILINE)]
    return os.environ.get("UV_TORCH_BACKEND") or ("cu126" if min(capabilities, default=_TURING) < _TURING else "auto")


@functools.cache
def _ask(arguments: tuple[str, ...], search_path: str | None) -> tuple[str, str | None]:
    try:
        done = subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=60, check=False)
    except FileNotFoundError:
        return "", None
    except (OSError, subprocess.SubprocessError) as error:
        return "", f"nvidia-smi failed: {error}"
    said = " ".join((done.stdout + done.stderr).split())[:200]
    return ("", f"nvidia-smi failed: {said}") if done.returncode else (done.stdout, None)
