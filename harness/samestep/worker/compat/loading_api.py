"""How transformers, PEFT and DeepSpeed load and build models, across their releases."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

from samestep.records import changes

#: The arguments of `from_pretrained` that say where a model's files are.
HUB_ARGUMENTS = (
    *("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token"),
    "use_auth_token",
)
#: The arguments that the loader reads itself, although a config has fields of the same names.
LOADER_ARGUMENTS = ("dtype", "torch_dtype", "quantization_config")
#: The arguments that choose among a model's weight files.
FILE_ARGUMENTS = ("subfolder", "revision", "variant", "use_safetensors", "from_tf", "from_flax", "_commit_hash")
#: The modules in which TRL has kept its models with a value head.
VALUE_HEAD_MODULES = ("trl.models.modeling_base", "trl.experimental.ppo.modeling_value_head")
#: Lightning's Trainer and its Fabric are each published under two names.
LIGHTNING_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
FABRIC_PACKAGES = ("lightning.fabric", "lightning_fabric")
#: The settings from which TRL's trainers with a loop of their own take their number of steps.
OWN_LOOP_TOTALS = ("num_total_batches",)


def weight_files(variant: str | None) -> list[str]:
    """Return the names of the files of which a model with weights has at least one."""
    middle = f".{variant}" if variant else ""
    return [
        name
        for stem, kind in (("model", "safetensors"), ("pytorch_model", "bin"))
        for name in (f"{stem}{middle}.{kind}", f"{stem}.{kind}.index{middle}.json")
    ]


def let_old_trainers_load_checkpoints() -> None:
    """From torch 2.6 on, `torch.load` takes only tensors by default, which transformers knows from 4.49 on."""
    release = tuple(map(int, sys.modules["transformers"].__version__.split(".")[:2]))
    if release < (4, 49) and sys.modules["torch"].__version__ >= "2.6":
        os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # the checkpoint is this case's own
        changes.note("torch.load takes any object by default, because the stack's torch is newer than its Trainer.")


def prefers_own_model_to_adapter_base() -> bool:
    """Say whether a folder with both a model and an adapter loads that model, and not the adapter's base."""
    return hasattr(importlib.import_module("transformers.integrations.peft"), "maybe_load_adapters")


def plain_register_parameter(register: Any) -> Any:
    """Return torch's own `register_parameter`, which `init_empty_weights` wraps while it is active."""
    while wrapped := inspect.getclosurevars(register).nonlocals.get("old_register_parameter"):
        register = wrapped
    return register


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
    name = "transformers.integrations.deepspeed"
    unused = types.SimpleNamespace(_hf_deepspeed_config_weak_ref=None)
    integration: Any = importlib.import_module(name) if "transformers" in sys.modules else unused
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


def dtype_argument(dtype: Any) -> dict[str, Any]:
    config_class = importlib.import_module("transformers").PretrainedConfig
    return {"dtype" if isinstance(getattr(config_class, "torch_dtype", None), property) else "torch_dtype": dtype}


def stored_dtype(config: Any) -> Any:
    """Return the dtype that a config says its checkpoint has, or None."""
    dtype = getattr(config, next(iter(dtype_argument(None))), None)
    return getattr(sys.modules["torch"], dtype, None) if isinstance(dtype, str) else dtype
