"""Turning a command into the same on one GPU, for a replay. Importing this imports no library."""

from __future__ import annotations

import dataclasses
import inspect
import os
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from samestep.records.replay import Replay
from samestep.virtual.core.patching import after_import
from samestep.worker.compat.loading_api import FABRIC_PACKAGES, LIGHTNING_PACKAGES
from samestep.worker.hooks import around

#: What a launcher would set for a world of one. With port 0, the store takes any free one.
_WORLD_OF_ONE = {"WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
_SHARDING_VARIABLES = re.compile(
    r"FSDP_.*|PARALLELISM_CONFIG_.*|ACCELERATE_(.*(FSDP|DEEPSPEED|PARALLELISM).*|GRADIENT_.*)"
)
#: The usual names of the options that say over how many ranks a model is spread.
_DEGREE = re.compile(r"(?i)(.*[-_.])?(parallel([-_][a-z]+)?|[tcspe]p|dp[-_](shard|replicate))[-_](size|degree)")


def arrange(replay: Replay) -> None:
    """Call as a process starts. A launcher goes on to start all its ranks, so it is left as it is."""
    if replay.first_rank_only:
        if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
            return
        _leave_first_rank_alone(sees_all_gpus=replay.sees_all_gpus)
    _set_degrees_to_one()
    after_import("torch.distributed.device_mesh", _make_meshes_of_one)
    for packages, path, name in (
        (LIGHTNING_PACKAGES, "trainer.trainer", "Trainer"),
        (FABRIC_PACKAGES, "fabric", "Fabric"),
    ):
        for module in (f"{package}.{path}" for package in packages):
            after_import(module, lambda m, name=name: around(getattr(m, name), "__init__", _on_one_device))  # type: ignore[misc]
    if replay.framework:
        _simplify_framework(replay)


def _leave_first_rank_alone(*, sees_all_gpus: bool) -> None:
    if os.environ["RANK"] != "0":
        os._exit(0)
    if os.environ["WORLD_SIZE"] != "1":
        os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)  # the launcher's store is for the whole world
        os.environ.update(_WORLD_OF_ONE)
    if not sees_all_gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]


def _set_degrees_to_one() -> None:
    for position, word in enumerate(sys.argv):
        name, _, value = word.partition("=")
        if _DEGREE.fullmatch(name) and value.isdecimal():
            sys.argv[position] = f"{name}=1"
        elif position and word.isdecimal() and _DEGREE.fullmatch(sys.argv[position - 1]):
            sys.argv[position] = "1"


def _make_meshes_of_one(module: ModuleType) -> None:
    def make(original: Callable[..., Any], device_type: str, mesh_shape: Any, **options: Any) -> Any:
        return original(device_type, (1,) * len(mesh_shape), **options)

    around(module, "init_device_mesh", make)


def _on_one_device(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(original).bind(*args, **kwargs)
    call.arguments.update(devices=1, num_nodes=1)
    original(*call.args, **call.kwargs)


def _simplify_framework(replay: Replay) -> None:
    """Give a Trainer or an Accelerator the replay's accumulation and, if it asks for that, no FSDP or DeepSpeed."""
    if replay.unsharded:
        for name in [name for name in os.environ if _SHARDING_VARIABLES.fullmatch(name)]:
            del os.environ[name]
    os.environ.pop("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", None)

    def finish_arguments(original: Callable[..., None], arguments: Any) -> None:
        arguments.gradient_accumulation_steps = replay.accumulation
        arguments.max_steps = replay.planned_steps or arguments.max_steps
        arguments.per_device_train_batch_size *= replay.batch_factor
        for field in dataclasses.fields(arguments) if replay.unsharded else ():
            if field.name in ("deepspeed", "fsdp", "fsdp_config", "parallelism_config"):
                setattr(arguments, field.name, field.default)
        original(arguments)

    def make_accelerator(original: Callable[..., None], accelerator: Any, *args: Any, **kwargs: Any) -> None:
        dropped = ("deepspeed_plugin", "deepspeed_plugins", "fsdp_plugin", "parallelism_config")
        kept = {name: value for name, value in kwargs.items() if name not in dropped or not replay.unsharded}
        original(accelerator, *args, **kept)
        accelerator.gradient_accumulation_steps = replay.accumulation

    if replay.framework == "trainer":
        after_import(
            "transformers.training_args", lambda m: around(m.TrainingArguments, "__post_init__", finish_arguments)
        )
    else:
        after_import("accelerate.accelerator", lambda m: around(m.Accelerator, "__init__", make_accelerator))
