"""The environment of processes that run inside a stack."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import sys
from pathlib import Path

import samestep
from samestep.host.cache import cache_folder, cache_root
from samestep.stacks.stack import Stack

#: Variables that steer a launch. A user's shell or cluster job may hold stray ones.
_LAUNCH_VARIABLES = re.compile(
    r"(LOCAL_|GROUP_|ROLE_|NODE_|CROSS_)?(RANK|WORLD_SIZE|SIZE)|MASTER_(ADDR|PORT)|ROLE_NAME|FORK_LAUNCHED"
    r"|(TORCHELASTIC|PET|ACCELERATE|FSDP|PARALLELISM_CONFIG|MEGATRON_LM|OMPI|PMI|PMIX|MV2|SLURM)_.*"
    r"|MPI_LOCAL(RANKID|NRANKS)|DS_ACCELERATOR|TORCH_DISTRIBUTED_DEBUG|SAMESTEP_(EXEC|SUITE)"
)
#: Variables that differ from shell to shell and mean nothing to training.
_SHELL_VARIABLES = re.compile(r"_|(OLD)?PWD|SHLVL|COLUMNS|LINES|WINDOWID|(PYTEST|TERM|SSH|TMUX|VSCODE|XDG_SESSION).*")
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


def environment_state() -> str:
    """Return a digest that changes with any variable that ranks would inherit and could heed."""
    heeded = (
        item
        for item in os.environ.items()
        if not (_SHELL_VARIABLES.fullmatch(item[0]) or _LAUNCH_VARIABLES.fullmatch(item[0]))
    )
    return hashlib.sha256(repr(sorted(heeded)).encode()).hexdigest()


def launch_variables() -> dict[str, str]:
    """Return the user's variables that `stack_environment` leaves out."""
    return {name: value for name, value in os.environ.items() if _LAUNCH_VARIABLES.fullmatch(name)}


def stack_environment(stack: Stack) -> dict[str, str]:
    """Return the user's environment, with the stack's programs first on PATH and samestep importable."""
    inherited = {name: value for name, value in os.environ.items() if not _LAUNCH_VARIABLES.fullmatch(name)}
    inherited.pop("PYTHONHOME", None)
    if stack.python.is_relative_to(cache_root()):
        inherited.pop("PYTHONDONTWRITEBYTECODE", None)  # or every start compiles the whole stack again
    # Made absolute, because ranks run in another folder.
    own_path = [str(Path(entry).absolute()) for entry in inherited.get("PYTHONPATH", "").split(os.pathsep) if entry]
    return {
        **inherited,
        "PATH": os.pathsep.join([str(stack.bin), inherited.get("PATH", os.defpath)]),
        "PYTHONPATH": os.pathsep.join([str(import_folder()), *own_path, *map(str, stack.additions)]),
        "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
    }


def worker_environment(stack: Stack, devices: str) -> dict[str, str]:
    environment = stack_environment(stack)
    if devices == "virtual":
        environment.pop("CUDA_VISIBLE_DEVICES", None)  # it names the machine's real GPUs
    # Importing torch's compiler makes this folder, by default among the temporary files.
    return {"TORCHINDUCTOR_CACHE_DIR": str(cache_root() / "compiled"), **environment, **steady_variables(devices)}


def steady_variables(devices: str) -> dict[str, str]:
    """Return the variables that make a run repeatable, and keep it on this machine."""
    return {
        # With TF32, fp32 products keep 10 bits, which is beyond the bounds. These outrank a program's own settings.
        **({"NVIDIA_TF32_OVERRIDE": "0", "TRITON_F32_DEFAULT": "ieee"} if devices == "cuda" else {}),
        # Threads do not survive a fork, and would make sums depend on the machine.
        "OMP_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "VECLIB_MAXIMUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        # Sets of names are ordered alike in every rank and under every launcher.
        "PYTHONHASHSEED": "0",
        "PYTHONUNBUFFERED": "1",
        "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
        "NCCL_SOCKET_IFNAME": LOOPBACK_INTERFACE,
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }


def import_folder() -> Path:
    """Return a folder that holds samestep alone. The package's real parent also holds the controller's dependencies."""
    package = Path(samestep.__file__).resolve().parent
    folder = cache_folder(f"imports/{hashlib.sha256(bytes(package)).hexdigest()[:12]}")
    link = folder / "samestep"
    if not link.is_symlink():
        with contextlib.suppress(FileExistsError):  # another process was quicker
            link.symlink_to(package, target_is_directory=True)
    return folder
