"""A mode as the accelerate and DeepSpeed config files that a user would write for it."""

from __future__ import annotations

import json
from typing import Any

from samestep.records.job import LOSS_SCALE, UNREACHED_NORM, Job, RunFolder
from samestep.scenario.vocabulary import MODES, Mode

_REPLACED = ("optimizer", "scheduler", "bfloat16")


def write_configs(job: Job, folder: RunFolder) -> None:
    mode = MODES.get(job.parallelism) or Mode(job.parallelism)  # a user's file can ask for ZeRO stage 0
    config: dict[str, Any] = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "MULTI_GPU" if mode.distributed else "NO",
        "num_machines": 1,
        "num_processes": job.ranks,
        "use_cpu": False,
    }
    if mode.zero_stage is not None:
        folder.deepspeed_config.write_text(json.dumps(_deepspeed(job, mode), indent=2), encoding="utf-8")
        settings = {
            "deepspeed_config_file": str(folder.deepspeed_config),
            "zero3_init_flag": mode.shards_parameters and job.zero3_init,
        }
        config.update(distributed_type="DEEPSPEED", deepspeed_config=settings)
    else:
        config["mixed_precision"] = "no" if job.precision == "fp32" else job.precision
    if mode.fsdp_version:
        config.update(distributed_type="FSDP", fsdp_config=job.user_config or _fsdp(mode))
    folder.accelerate_config.write_text(json.dumps(config, indent=2), encoding="utf-8")  # JSON is YAML too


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
