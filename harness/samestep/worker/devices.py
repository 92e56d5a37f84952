"""Setting up the devices of a process."""

from __future__ import annotations

import os

from samestep import virtual
from samestep.records import changes
from samestep.records.job import RUN_FOLDER_VARIABLE
from samestep.records.layout import Layout
from samestep.virtual.stand_ins import libraries, packages
from samestep.worker import loopback
from samestep.worker.failures import MachineFault
from samestep.worker.vllm import package as vllm


def prepare(layout: Layout) -> None:
    """Call before any library but torch is imported: they ask about CUDA as they load."""
    if layout.devices == "virtual":
        virtual.install(layout.gpus_per_node, gpu_memory=layout.gpu_memory)
    else:
        libraries.prepare_real_gpus()
    if layout.devices == "cuda" and os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        changes.note("TF32 is off, so that fp32 keeps its precision.")
    if "vllm" not in packages.provided and RUN_FOLDER_VARIABLE not in os.environ:  # a command has decided that
        vllm.provide(hides_installed=True)
    loopback.confine_stores()


def require_gpus(count: int) -> None:
    """Fail unless torch finds `count` GPUs. The libraries would otherwise train on the CPU without a word."""
    import torch

    found = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if found < count:
        raise MachineFault(f"torch finds no GPU {found}, although nvidia-smi lists it; do the driver and torch fit?")
