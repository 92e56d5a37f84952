"""How transformers, PEFT and DeepSpeed load and build models, across their releases."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

#: The arguments of `from_pretrained` that say where a model's files are.
HUB_ARGUMENTS = (
    *("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token"),
    "use_auth_token",
)
#: The arguments that the loader reads itself, although a config has fields of the same names.
LOADER_ARGUMENTS = ("dtype", "torch_dtype", "quantization_config")
#: The arguments that choose among a model's weight files.
FILE_ARGUMENTS = ("subfolder", "revision", "variant", "use_safetensors", "from_tf", "from_flax", "_commit_hash")


def config_class(module: ModuleType) -> Any:
    """Return the base class of configs from `transformers.configuration_utils`."""
    return getattr(module, "PreTrainedConfig", None) or module.PretrainedConfig


def in_checkpoint_format(model: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    """Name and split tensors as published checkpoints do. From version 5 on, the loader converts them."""
    try:
        conversion = importlib.import_module("transformers.core_model_loading")
    except ModuleNotFoundError:
        return tensors
    return dict(conversion.revert_weight_conversion(model, tensors))


@contextlib.contextmanager
def without_zero3() -> Iterator[None]:
    """Keep ZeRO-3 from sharding new models, whether transformers or the script itself has turned it on."""
    integration: Any = importlib.import_module("transformers.integrations.deepspeed")
    partitioning = sys.modules.get("deepspeed.runtime.zero.partition_parameters")
    context = getattr(partitioning, "top_level_context", None)
    patched = context is not None and getattr(context, "patched", True)
    config, integration._hf_deepspeed_config_weak_ref = integration._hf_deepspeed_config_weak_ref, None
    if context is not None and patched:
        context.unpatch_init_and_builtins()
    try:
        yield
    finally:
        integration._hf_deepspeed_config_weak_ref = config
        if context is not None and patched:
            context.patch_init_and_builtins()
