"""A mode as the accelerate and DeepSpeed config files that a user would write for it."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from samestep.records.job import RunFolder
from samestep.records.layout import MODES, Layout, Mode
from samestep.records.script import LOSS_SCALE, Training

_FORCES_ADAM = "zero_force_ds_cpu_optimizer"


def write_configs(job: Training, folder: RunFolder) -> None:
    config = {
        "compute_environment": "LOCAL_MACHINE",
        "num_machines": 1,
        "num_processes": job.layout.world_size,
        "use_cpu": False,
        **_WRAPPERS[job.layout.mode.wrapper](job, folder),
        **_mesh_section(job),
    }
    if "deepspeed_config" not in config:
        config["mixed_precision"] = "no" if job.precision == "fp32" else job.precision
    folder.accelerate_config.write_text(json.dumps(config, indent=2), encoding="utf-8")  # JSON is YAML too


def config_changes(layout: Layout) -> list[str]:
    """How the config that is written differs from the user's own file."""
    if layout.mode.zero_stage is None or not layout.user_config:
        return []
    changes = ["The DeepSpeed config's batch sizes, number of steps and precision follow the case's settings."]
    if layout.mode.offloads_optimizer and not layout.user_config.keys() & {"optimizer", _FORCES_ADAM}:
        changes.append("DeepSpeed offloads the case's optimizer instead of putting its own Adam in its place.")
    return changes


def _mesh_section(job: Training) -> dict[str, Any]:
    mode, mesh = job.layout.mode, job.layout.mesh
    is_deepspeed = mode.zero_stage is not None
    if (mesh.context if is_deepspeed else mode.replicate * mesh.tensor * mesh.context) == 1:
        return {}
    sizes = {"dp_replicate": mesh.replicate, "dp_shard": mesh.shard, "tp": mesh.tensor}
    keys: dict[str, Any] = {f"{axis}_size": size for axis, size in sizes.items()}
    keys["sp_size" if is_deepspeed else "cp_size"] = mesh.context
    if is_deepspeed:
        keys["sp_attn_implementation"] = "sdpa" if job.attention == "auto" else job.attention
    section = {f"parallelism_config_{key}": value for key, value in keys.items()}
    return {"parallelism_config": section | (job.layout.mesh_options or {})}


def _fsdp_section(job: Training, folder: RunFolder) -> dict[str, Any]:
    return {"distributed_type": "FSDP", "fsdp_config": job.layout.user_config or _fsdp(job.layout.mode)}


def _deepspeed_section(job: Training, folder: RunFolder) -> dict[str, Any]:
    folder.deepspeed_config.write_text(json.dumps(_deepspeed(job, job.layout.mode), indent=2), encoding="utf-8")
    settings = {
        "deepspeed_config_file": str(folder.deepspeed_config),
        "zero3_init_flag": job.layout.mode.shards_parameters and job.layout.zero3_init,
    }
    return {"distributed_type": "DEEPSPEED", "deepspeed_config": settings}


#: For each wrapper that a mode can name, the part of accelerate's config that asks for it.
_WRAPPERS: dict[str, Callable[[Training, RunFolder], dict[str, Any]]] = {
    **dict.fromkeys(("none", "data_parallel"), lambda job, folder: {"distributed_type": "NO"}),
    **dict.fromkeys(("ddp", "tp"), lambda job, folder: {"distributed_type": "MULTI_GPU"}),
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


def _deepspeed(job: Training, mode: Mode) -> dict[str, Any]:
    # A user's file that says nothing of clipping is left so: DeepSpeed then ignores the trainer's `max_grad_norm`.
    config = dict(job.layout.user_config or {"gradient_clipping": "auto"})
    if "total_num_steps" in (schedule := config.get("scheduler", {}).get("params", {})):
        config["scheduler"] = {**config["scheduler"], "params": {**schedule, "total_num_steps": "auto"}}
    bf16 = config.pop("bfloat16", None) or config.get("bf16") or {}
    return {
        "zero_optimization": _zero(mode),
        _FORCES_ADAM: "optimizer" in config,
        **config,
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "bf16": {**bf16, "enabled": job.precision == "bf16"},
        "fp16": {**(config.get("fp16") or {}), "enabled": job.precision == "fp16", "loss_scale": LOSS_SCALE},
    }
