"""transformers, across its releases."""

from __future__ import annotations

import dataclasses
import difflib
import importlib
import os
import re
from typing import Any

import transformers

from samestep.records.intent import Reference
from samestep.records.layout import Mesh
from samestep.records.script import Training
from samestep.worker.compat import accepts
from samestep.worker.refusals import Misconfigured, Unsupported

TRAINER_RENAMES = {"processing_class": "tokenizer"}


def make_config(config_class: Any, pinned: dict[str, Any], chosen: dict[str, Any]) -> Any:
    """Build a config. `pinned` fields are left out where this release lacks them, but `chosen` ones must exist."""
    fields = [field.name for field in dataclasses.fields(config_class) if field.init]
    for name in chosen:
        if name not in fields:
            nearest = difflib.get_close_matches(name, fields, n=1)
            hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
            raise Misconfigured(f"trainer_args: this stack's {config_class.__name__} has no field {name!r}{hint}")
        if isinstance(chosen[name], str) and _takes_no_text(config_class.__dataclass_fields__[name].type):
            raise Misconfigured(f"trainer_args: {name} takes no text, and got {chosen[name]!r}; leave out the quotes")
    try:
        return config_class(**{**{name: value for name, value in pinned.items() if name in fields}, **chosen})
    except (ValueError, TypeError) as error:
        for name, value in chosen.items():
            if name in str(error) or (isinstance(value, str) and value and value in str(error)):
                raise Misconfigured(f"trainer_args: {config_class.__name__} refuses {name}: {error}") from None
        raise


def _takes_no_text(annotation: object) -> bool:
    """Whether a field is a number or a flag. No release checks that, so text would fail later, or count as true."""
    words = set(re.findall(r"\w+", str(annotation))) - {"class", "typing", "Optional", "Union", "None", "NoneType"}
    return words <= {"int", "float", "bool"}


def token_loss_reference(trainer: Any, job: Training) -> Reference:
    """Return the reference of a loss that is a mean over tokens.

    That mean equals the full batch's only if the Trainer counts the tokens over all micro-batches and ranks.
    """
    counts_tokens = accepts(transformers.Trainer.training_step, "num_items_in_batch")
    if not counts_tokens or not getattr(trainer, "model_accepts_loss_kwargs", True):
        return "micro_batches"
    if job.layout.data_parallel_size == 1 or getattr(trainer.args, "average_tokens_across_devices", False):
        return "full_batch"
    return "same_ranks"


def takes_images(config: Any) -> bool:
    has_encoder = getattr(config, "vision_config", None) is not None
    return has_encoder and type(config) in getattr(transformers, "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING", ())


def text_config(model: Any) -> Any:
    config = getattr(model, "config", None)
    return getattr(config, "text_config", None) or config


def generator_class(config: Any) -> Any:
    if takes_images(config):
        return transformers.AutoModelForImageTextToText
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise Misconfigured(f"model: {config.model_type} is neither a causal language model nor a vision-language one")
    return transformers.AutoModelForCausalLM


def attention_argument(model: Any, attention: str) -> dict[str, Any]:
    flags = {"sdpa": ["sdpa"], "flex_attention": ["flex_attn"], "flash_attention_2": ["flash_attn", "flash_attn_2"]}
    if attention in flags and not any(getattr(model, f"_supports_{flag}", False) for flag in flags[attention]):
        raise Unsupported(f"{type(model).__name__} has no {attention} in this release")
    return {} if attention == "auto" else {"attn_implementation": attention}


def tensor_parallel_arguments(model: Any, mesh: Mesh) -> dict[str, Any]:
    """The arguments of `from_pretrained` that split a model's layers over the mesh's tensor axis."""
    if not getattr(text_config(model), "base_model_tp_plan", None):
        raise Unsupported(f"{type(model).__name__} has no plan for tensor parallelism in this release")
    config_class = getattr(getattr(transformers, "distributed", None), "DistributedConfig", None)
    fields = getattr(config_class, "__dataclass_fields__", ())
    if config_class and "fsdp_size" in fields:
        os.environ.pop("ACCELERATE_USE_FSDP", None)  # transformers shards such a model itself
        sizes = {"tp_size": mesh.tensor, "fsdp_size": mesh.shard, "dp_replicate_size": mesh.replicate}
        return {"distributed_config": config_class(**{name: size for name, size in sizes.items() if size > 1})}
    if mesh.world_size == mesh.tensor:
        return {"tp_plan": "auto"}
    device_mesh = importlib.import_module("accelerate").ParallelismConfig().build_device_mesh("cuda")
    return {"tp_plan": "auto", "tp_size": mesh.tensor, "device_mesh": device_mesh}


def asks_for_evaluation(trainer_args: dict[str, Any]) -> bool:
    return any(trainer_args.get(name, "no") != "no" for name in ("eval_strategy", "evaluation_strategy"))
