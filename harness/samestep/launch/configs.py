"""A mode as the accelerate and DeepSpeed config files that a user would write for it."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from samestep.records.job import LOSS_SCALE, UNREACHED_NORM, Job, RunFolder
from samestep.records.layout import MODES, Layout, Mode

_REPLACED = ("optimizer", "scheduler", "bfloat16")


def write_configs(job: Job, folder: RunFolder) -> None:
    config = {
        "compute_environment": "LOCAL_MACHINE",
        "num_machines": 1,
        "num_processes": job.layout.world_size,
        "use_cpu": False,
        **_WRAPPERS[job.layout.mode.wrapper](job, folder),
    }
    if "deepspeed_config" not in config:
        config["mixed_precision"] = "no" if job.precision == "fp32" else job.precision
    folder.accelerate_config.write_text(json.dumps(config, indent=2), encoding="utf-8")  # JSON is YAML too


def config_changes(layout: Layout) -> list[str]:
    """How the config that is written differs from the user's own file."""
    if layout.mode.zero_stage is None or not layout.user_config:
        return []
    replaced = [key for key in ("optimizer", "scheduler") if key in layout.user_config]
    return [
        "The DeepSpeed config's batch sizes, clipping and precision follow the case's settings.",
        *(f"The DeepSpeed config's {key} gave way to the case's own." for key in replaced),
    ]


def _fsdp_section(job: Job, folder: RunFolder) -> dict[str, Any]:
    return {"distributed_type": "FSDP", "fsdp_config": job.layout.user_config or _fsdp(job.layout.mode)}


def _deepspeed_section(job: Job, folder: RunFolder) -> dict[str, Any]:
    folder.deepspeed_config.write_text(json.dumps(_deepspeed(job, job.layout.mode), indent=2), encoding="utf-8")
    settings = {
        "deepspeed_config_file": str(folder.deepspeed_config),
        "zero3_init_flag": job.layout.mode.shards_parameters and job.layout.zero3_init,
    }
    return {"distributed_type": "DEEPSPEED", "deepspeed_config": settings}


#: For each wrapper that a mode can name, the part of accelerate's config that asks for it.
_WRAPPERS: dict[str, Callable[[Job, RunFolder], dict[str, Any]]] = {
    "none": lambda job, folder: {"distributed_type": "NO"},
    "ddp": lambda job, folder: {"distributed_type": "MULTI_GPU"},
    **dict.fromkeys(("fsdp1", "fsdp2"), _fsdp_section),
    **dict.fromkeys(("zero0", "zero1", "zero2", "zero3"), _deepspeed_section),
}
if _unwritten := [name for name, mode in MODES.items() if mode.wrapper not in _WRAPPERS]:
    raise ImportError(f"no accelerate config is written for the mode {_unwritten[0]}")


def _fsdp(mode: Mode) -> dict[str, Any]:
    common = {
        "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "fsdp_cpu_ram_efficient_loading": False,
        "fsdp_offload_params": mode.offloads_parameters,
        "fsdp_state_dict_type": "FULL_STATE_DICT",
    }
    if mode.fsdp_version == 2:
        return {**common, "fsdp_version": 2, "fsdp_reshard_after_forward": True}
    # No version key: releases before FSDP2 do not know it.
    return {**common, "fsdp_sharding_strategy": "FULL_SHARD", "fsdp_use_orig_params": True}


def _zero(mode: Mode) -> dict[str, Any]:
    # The default buckets take gigabytes.
    zero: dict[str, Any] = {"stage": mode.zero_stage, "reduce_bucket_size": 50_000, "allgather_bucket_size": 50_000}
    if mode.shards_parameters:
        # By default a model this small would stay whole on every rank.
        zero.update(stage3_param_persistence_threshold=0, stage3_gather_16bit_weights_on_model_save=True)
    if mode.offloads_optimizer:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
    if mode.offloads_parameters:
        zero["offload_param"] = {"device": "cpu", "pin_memory": True}
    return zero


def _deepspeed(job: Job, mode: Mode) -> dict[str, Any]:
    # A user's optimizer gives way to the case's own, which the reference has too.
    own = {key: value for key, value in (job.user_config or {}).items() if key not in _REPLACED}
    return {
        "zero_optimization": _zero(mode),
        **own,
        "zero_force_ds_cpu_optimizer": False,  # it is an Adam, and has to be compiled
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": job.trainer_args.get("max_grad_norm", UNREACHED_NORM),
        "bf16": {"enabled": job.precision == "bf16"},
        "fp16": {"enabled": job.precision == "fp16", "loss_scale": LOSS_SCALE},
    }
