"""PEFT, across its releases."""

from __future__ import annotations

import re
from typing import Any

import torch

from samestep.worker.compat import accepts
from samestep.worker.refusals import Unsupported


def is_linear(layer: Any) -> bool:
    return isinstance(layer, torch.nn.Linear) or type(layer).__name__ == "Conv1D"  # GPT-2's transposed kind


def base_name(name: str) -> str:
    """Return the name that a parameter had before an adapter was put around its layer."""
    return re.sub(r"^base_model\.model\.|base_layer\.", "", name)


def lora_config(model: Any, task_type: str, *, dora: bool = False) -> Any:
    """Return a LoRA config for every linear layer but the head. Early releases have no `all-linear`."""
    import peft  # optional in a user's own environment

    head = model.get_output_embeddings()
    adapted = {name for name, layer in model.named_modules() if is_linear(layer) and layer is not head}
    # PEFT matches the end of a name, and a layer's last name, such as its index in a list, may be another module's too.
    taken = {name.rpartition(".")[2] for name, _ in model.named_modules() if name not in adapted}
    names = {name if (last := name.rpartition(".")[2]) in taken else last for name in adapted}
    if dora and not accepts(peft.LoraConfig, "use_dora"):
        raise Unsupported("this release of PEFT has no DoRA")
    options = {"target_modules": sorted(names), "task_type": task_type, **({"use_dora": True} if dora else {})}
    return peft.LoraConfig(r=4, lora_alpha=16, lora_dropout=0.0, **options)


def has_lora(layer: Any) -> bool:
    return "lora_A" in layer._modules


def has_dora(layer: Any) -> bool:
    return bool(layer._modules.get("lora_magnitude_vector"))


def has_adapter(layer: Any) -> bool:
    return "base_layer" in layer._modules


def lora_form(layer: Any) -> tuple[float, int, bool] | None:
    """Return the factor, the rank and the transposition with which a plain LoRA adapter is merged into its weight."""
    is_plain = has_lora(layer) and list(layer.lora_A) == ["default"] and is_linear(layer.base_layer)
    if not is_plain or has_dora(layer) or getattr(layer, "lora_variant", None):
        return None
    return float(layer.scaling["default"]), int(layer.r["default"]), bool(layer.fan_in_fan_out)
