"""The machine's real GPUs, found without torch."""

from __future__ import annotations

import functools
import os
import re
import subprocess

_LISTED = re.compile(r"^\s*(GPU|MIG) .*\(UUID: ([^)]+)\)", re.MULTILINE)


def real_gpus() -> list[str]:
    """Return the names of the visible GPUs, in the form that CUDA_VISIBLE_DEVICES takes."""
    return list(gpu_identities())


def gpu_identities() -> dict[str, str]:
    """Map the name of each visible GPU to an id that is the same in every process, whichever GPUs that one sees."""
    listed = [(kind, uuid.replace("/", "-")) for kind, uuid in _LISTED.findall(_listing(os.environ.get("PATH"))[0])]
    whole = {str(index): uuid for index, uuid in enumerate(uuid for kind, uuid in listed if kind == "GPU")}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return whole
    found: dict[str, str] = {}
    for entry in (entry.strip() for entry in visible.split(",")):
        by_uuid = [uuid for _, uuid in listed if entry.startswith(("GPU-", "MIG-")) and uuid.startswith(entry)]
        identity = whole.get(entry) or next(iter(by_uuid), None)
        if identity is None or identity in found.values():
            break  # CUDA ignores everything from the first entry that names no further device
        found[entry] = identity
    return found


def driver_fault() -> str | None:
    """Return what nvidia-smi said, if it is installed and failed."""
    return _listing(os.environ.get("PATH"))[1]


@functools.cache
def _listing(search_path: str | None) -> tuple[str, str | None]:
    try:
        done = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60, check=False)
    except FileNotFoundError:
        return "", None
    except (OSError, subprocess.SubprocessError) as error:
        return "", f"nvidia-smi failed: {error}"
    said = " ".join((done.stdout + done.stderr).split())[:200]
    return ("", f"nvidia-smi failed: {said}") if done.returncode else (done.stdout, None)
