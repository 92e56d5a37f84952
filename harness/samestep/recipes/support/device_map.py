"""Spreading a model over GPUs: the embeddings on the first, the head on the last, the layers in between."""

from __future__ import annotations

from typing import Any

import torch


def spread(model: Any, gpus: list[int]) -> dict[str, int]:
    lists = [(name, module) for name, module in model.named_modules() if isinstance(module, torch.nn.ModuleList)]
    layers_name, layers = max(lists, key=lambda entry: sum(weight.numel() for weight in entry[1].parameters()))
    embeddings = model.get_input_embeddings().weight
    placed: dict[str, int] = {}

    def place(prefix: str, module: Any) -> None:
        for name, _ in (*module.named_parameters(prefix, recurse=False), *module.named_buffers(prefix, recurse=False)):
            placed[name] = gpus[0]
        for short_name, child in module.named_children():
            name = f"{prefix}.{short_name}" if prefix else short_name
            if child is layers:
                for index in range(len(layers)):
                    placed[f"{name}.{index}"] = gpus[round(index * (len(gpus) - 1) / max(len(layers) - 1, 1))]
            elif layers_name.startswith(f"{name}."):
                place(name, child)
            else:
                # A tied head has to stay with the embeddings.
                is_tied = getattr(child, "weight", None) is embeddings
                placed[name] = gpus[-1] if f"{layers_name}.0" in placed and not is_tied else gpus[0]

    place("", model)
    return placed
