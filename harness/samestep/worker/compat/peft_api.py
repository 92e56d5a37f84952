"""PEFT, across its releases."""

from __future__ import annotations

from typing import Any

import torch


def is_linear(layer: Any) -> bool:
    return isinstance(layer, torch.nn.Linear) or type(layer).__name__ == "Conv1D"  # GPT-2's transposed kind


def lora_config(model: Any, task_type: str) -> Any:
    """Return a LoRA config for every linear layer but the head. Early releases have no `all-linear`."""
    import peft  # optional in a user's own environment

    head = model.get_output_embeddings()
    names = {name.rpartition(".")[2] for name, layer in model.named_modules() if is_linear(layer) and layer is not head}
    return peft.LoraConfig(r=4, lora_alpha=16, lora_dropout=0.0, target_modules=sorted(names), task_type=task_type)
