"""The machine's real GPUs: those that the driver lists, and whether the torch of a stack can compute on them."""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
import threading
from pathlib import Path

from samestep.host.cache import cache_folder
from samestep.host.driver import nvidia_smi
from samestep.host.process import KeptProcess
from samestep.launch.environment import environment_state, worker_environment
from samestep.stacks.stack import Stack

_LISTED = re.compile(r"^\s*(GPU|MIG) .*\(UUID: ([^)]+)\)", re.MULTILINE)
_TRIAL_SECONDS = 300
_trying = threading.Lock()
_faults: dict[tuple[Path, str], str | None] = {}


def real_gpus() -> list[str]:
    """Return the names of the visible GPUs, in the form that CUDA_VISIBLE_DEVICES takes."""
    return list(gpu_identities())


def gpu_identities() -> dict[str, str]:
    """Map the name of each visible GPU to an id that is the same in every process, whichever GPUs that one sees.

    Where a visible GPU is split by MIG, its first instance is the only GPU. CUDA hides whole GPUs from a process that
    sees an instance, and NCCL does not join the instances of one GPU.
    """
    instances: dict[str, list[str]] = {}
    for kind, uuid in _LISTED.findall(nvidia_smi("-L")[0]):
        if kind == "GPU":
            instances[uuid] = []
        else:
            instances[next(reversed(instances))].append(uuid)
    whole = {str(index): uuid for index, uuid in enumerate(instances)}
    uuids = [uuid for gpu, own in instances.items() for uuid in (gpu, *own)]
    found: dict[str, str] = {}
    for entry in (entry.strip() for entry in os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(whole)).split(",")):
        by_uuid = (uuid for uuid in uuids if entry.startswith(("GPU-", "MIG-")) and uuid.startswith(entry))
        identity = whole.get(entry) or next(by_uuid, None)
        if identity is None or identity in found.values():
            break  # CUDA ignores everything from the first entry that names no further device
        if split := instances.get(identity, [identity]):
            return {split[0]: split[0].replace("/", "-")}
        found[entry] = identity
    return found


def driver_fault() -> str | None:
    """Return what nvidia-smi said, if it is installed and failed."""
    return nvidia_smi("-L")[1]


def why_unreachable(stack: Stack) -> str | None:
    """Return why the stack's torch cannot compute on this machine's GPUs, or None if it can. It is tried once."""
    if not stack.has_cuda_torch:
        return f"the torch of {stack.description} was built without CUDA"
    with _trying:
        key = (stack.python, environment_state())
        fault = _faults[key] = _faults[key] if key in _faults else _try_gpus(stack)
    return fault and (
        f"torch {stack.packages['torch']} of {stack.description} cannot use the GPU ({fault}); "
        "UV_TORCH_BACKEND chooses another build for the stacks that samestep makes"
    )


def _try_gpus(stack: Stack) -> str | None:
    environment = {**worker_environment(stack, "cuda"), "CUDA_VISIBLE_DEVICES": ",".join(real_gpus())}
    with tempfile.TemporaryFile() as log:
        command = [str(stack.python), "-m", "samestep.worker.gpu_trial"]
        trial = KeptProcess(command, environment, cwd=cache_folder("imports"), stdout=log, stderr=log)
        try:
            status = trial.popen.wait(_TRIAL_SECONDS)
        except subprocess.TimeoutExpired:
            return f"it did not answer within {_TRIAL_SECONDS} s"
        finally:
            trial.stop()
        log.seek(0)
        said = log.read().decode(errors="replace").splitlines() or [f"it ended with status {status}"]
    return said[-1][:300] if status else None
