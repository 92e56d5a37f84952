"""Importing, before the fork, what ranks would otherwise each import after it."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import importlib.metadata
from collections.abc import Iterable

from samestep.records.script import Training
from samestep.worker import hooks, sources

#: The modules that touch no GPU as they load. A process that has touched one cannot fork ranks that use CUDA.
_SAFE_ON_REAL_GPUS = (
    "torch",
    "numpy",
    "datasets",
    "tokenizers",
    "safetensors.torch",
    "samestep.virtual.distributed.journal",
)
_COMMON = (
    "samestep.worker.observer",
    "samestep.recipes.support.tasks",
    "samestep.worker.compat.accelerate_api",
    "transformers.trainer",
    "transformers.integrations.peft",
    "peft",
    "deepspeed",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.algorithms.ddp_comm_hooks",
)

#: A rank lives for a second, and has little to gain from frequent collections.
_ALLOCATIONS_PER_COLLECTION = 50_000

_tried: set[str] = set()


def preload_stack(devices: str) -> None:
    # The libraries ask for each other's versions dozens of times a run, and each answer parses a long file.
    importlib.metadata.version = functools.cache(importlib.metadata.version)
    importlib.metadata.metadata = functools.cache(importlib.metadata.metadata)
    _load(_SAFE_ON_REAL_GPUS + (_COMMON if devices == "virtual" else ()))
    if devices == "virtual":
        # transformers 5 compiles a thousand patterns on its first load, which is a third of a tiny run.
        with contextlib.suppress(Exception):
            importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
        gc.freeze()


def preload_for(job: Training) -> None:
    if job.devices != "virtual":
        return
    trainers = [job.trainer] if job.is_built_in else ["sft", "dpo", "ppo"]
    names = [f"trl.trainer.{name}_trainer" for name in trainers] + [f"trl.experimental.{name}" for name in trainers]
    if job.model.isidentifier():
        names.append(f"transformers.models.{job.model}.modeling_{job.model}")
    if job.adapter != "none":  # PEFT imports it wherever it is installed
        names += ["bitsandbytes", "peft.tuners.lora.bnb", "transformers.integrations.bitsandbytes"]
    if job.layout.mode.zero_stage is not None:
        names.append("deepspeed.compile.backend")  # every engine imports it, and it imports all of Inductor
    _load(names)


def _load(names: Iterable[str]) -> None:
    new = [name for name in names if name not in _tried]
    _tried.update(new)
    gc.disable()  # importing makes no garbage, but sets off many collections
    for name in new:
        # Errors are ignored: a rank that needs a module which fails here meets the error itself, and reports it.
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    if new:
        hooks.note_imported_functions(sources.note_modules())
    gc.freeze()  # or each rank's first collection would copy every page
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    gc.enable()
