"""The keys of accelerate's and DeepSpeed's config files: which are misspelt, and which a case leaves out."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from samestep.scenario.document import Document, Route
from samestep.scenario.names import known_name, nearest_name

#: The keys in which accelerate writes a short DeepSpeed config of its own.
SHORT_FORM = (
    *("zero_stage", "offload_optimizer_device", "offload_param_device", "zero3_save_16bit_model"),
    *("gradient_clipping", "gradient_accumulation_steps"),
)
_FOR_DEEPSPEED = (*SHORT_FORM, "deepspeed_config_file", "zero3_init_flag")
_FOR_FSDP = (
    *("version", "offload_params", "min_num_params", "sharding_strategy", "reshard_after_forward"),
    *("auto_wrap_policy", "transformer_layer_cls_to_wrap", "backward_prefetch", "state_dict_type"),
    *("forward_prefetch", "use_orig_params", "cpu_ram_efficient_loading", "sync_module_states"),
    *("activation_checkpointing", "activation_checkpointing_offload", "ignored_modules"),
)
#: By section, the keys whose misspelling would test something else. Releases add keys, so unlike ones are let through.
_KEYS: dict[tuple[str, ...], tuple[str, ...]] = {
    (): (
        *("distributed_type", "mixed_precision", "fsdp_config", "deepspeed_config", "parallelism_config"),
        *("zero_optimization", "gradient_accumulation_steps", "gradient_clipping", "optimizer", "scheduler"),
        *("tensor_parallel", "sequence_parallel_size", "bf16", "bfloat16", "fp16"),
    ),
    ("fsdp_config",): tuple(f"fsdp_{name}" for name in _FOR_FSDP),
    ("deepspeed_config",): _FOR_DEEPSPEED,
    ("zero_optimization",): ("stage", "offload_optimizer", "offload_param"),
    ("tensor_parallel",): ("autotp_size",),
    **{("zero_optimization", part): ("device",) for part in ("offload_optimizer", "offload_param")},
    **{(precision,): ("enabled",) for precision in ("bf16", "bfloat16", "fp16")},
}
_STRATEGIES = ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "HYBRID_SHARD_ZERO2")
_FSDP_VALUES = {
    "fsdp_sharding_strategy": _STRATEGIES,
    "fsdp_reshard_after_forward": _STRATEGIES,
    "fsdp_auto_wrap_policy": ("TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "NO_WRAP"),
    "fsdp_backward_prefetch": ("BACKWARD_PRE", "BACKWARD_POST", "NO_PREFETCH"),
    "fsdp_state_dict_type": ("FULL_STATE_DICT", "LOCAL_STATE_DICT", "SHARDED_STATE_DICT"),
}
#: The keys that say where and how processes start, which the case decides.
_ABOUT_MACHINES = (
    *("compute_environment", "num_processes", "num_machines", "machine_rank", "gpu_ids", "same_network"),
    *("main_process_ip", "main_process_port", "rdzv_backend", "main_training_function"),
    *("deepspeed_multinode_launcher", "deepspeed_hostfile", "deepspeed_inclusion_filter", "deepspeed_exclusion_filter"),
)
_SECTION_OF = {"FSDP": "fsdp_config", "DEEPSPEED": "deepspeed_config"}
#: How alike a misspelling is to its name. One letter that is missing from five stays above it.
_LIKENESS = 0.88


def spelling(key: str, section: Route) -> str:
    """The key as the libraries read it. accelerate lets the keys of FSDP go without their prefix."""
    lacks_prefix = [str(part).lower() for part in section] == ["fsdp_config"] and not key.lower().startswith("fsdp")
    return f"fsdp_{key.lower()}" if lacks_prefix else key.lower()


def refuse_misspellings(document: Document) -> None:
    for route, names in _KEYS.items():
        for key in _section(document, *route):
            if key not in names and (meant := _meant(key, names)):
                raise document.error((*route, key), f"unknown key {key!r}; did you mean {meant!r}?")
    for key, value in _section(document, "fsdp_config").items():
        values = _FSDP_VALUES.get(key, ())
        if not known_name(str(value), values) and (meant := _meant(str(value).lower(), [*map(str.lower, values)])):
            message = f"{key}: unknown value {value!r}; did you mean {meant.upper()!r}?"
            raise document.error(("fsdp_config", key), message)


def left_out(document: Document, distributed_type: str) -> Iterator[str]:
    """The keys of an accelerate config that ask for something which the case does not do."""
    used = ("distributed_type", "mixed_precision", "parallelism_config", _SECTION_OF.get(distributed_type))
    inner = _section(document, "deepspeed_config") if distributed_type == "DEEPSPEED" else {}
    for section, known in ((_section(document), used), (inner, _FOR_DEEPSPEED)):
        for key, value in section.items():
            if key not in (*known, *_ABOUT_MACHINES) and value and str(value).lower() not in ("no", "none", "false"):
                yield key


def _section(document: Document, *route: str) -> dict[str, Any]:
    return value if isinstance(value := document.at(*route), dict) else {}


def _meant(typed: str, names: Collection[str]) -> str | None:
    """In a short name, two swapped letters leave little likeness."""
    swapped = (name for name in names if sorted(name) == sorted(typed))
    return nearest_name(typed, names, _LIKENESS) or next(swapped, None)
