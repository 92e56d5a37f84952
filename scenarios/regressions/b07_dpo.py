"""DPO on a split model whose last layer leaves its own GPU as the current one."""

from __future__ import annotations

from typing import Any

import torch


def current_device_moves(run: Any) -> Any:
    trainer = run.build("dpo")
    head = trainer.model.get_output_embeddings()
    head.register_forward_hook(lambda layer, inputs, output: torch.cuda.set_device(layer.weight.device))
    return trainer
