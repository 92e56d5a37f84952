"""Finding out how a model really runs: what wraps it, how it is split, and which types it computes in."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
import torch.distributed as dist

from samestep.records.recording import Engagement
from samestep.worker.compat import bitsandbytes_api, deepspeed_api, peft_api, torch_api
from samestep.worker.observe.parts import Weight


class EngagementWatch:
    """Watches the linear layers of the first step."""

    def __init__(self) -> None:
        self._dtypes: set[str] = set()
        self._hook = torch.nn.modules.module.register_module_forward_hook(self._note_output)

    def result(
        self, trained: Any, policy: Any, weights: list[Weight], stepped: dict[str, int], batch_devices: int
    ) -> Engagement:
        """`trained` is the outermost wrapper around the `policy`, and `weights` are its parameters."""
        self._hook.remove()
        cuts, layers = max((weight.cuts for weight in weights), default=1), list(policy.modules())
        wrapper = wrapper_of(trained)
        return Engagement(
            backend=str(dist.get_backend()) if dist.is_initialized() else None,
            wrapper="tp" if wrapper == "none" and cuts > 1 else wrapper,
            sizes={weight.parts[0].name: weight.parts[0].size for weight in weights},
            resident_elements=sum(weight.parts[0].tensor.numel() for weight in weights),
            stepped=stepped,
            quantized_layers=dict(Counter(filter(None, map(bitsandbytes_api.quantization_of, layers)))),
            adapter_layers=sum(map(peft_api.has_lora, layers)),
            dora_layers=sum(map(peft_api.has_dora, layers)),
            compute_dtypes=sorted(self._dtypes),
            attention=getattr(getattr(policy, "config", None), "_attn_implementation", None),
            tensor_shards=cuts,
            batch_devices=batch_devices,
        )

    def _note_output(self, layer: Any, inputs: Any, output: Any) -> None:
        # A router may derive from a linear layer, and return several results.
        if peft_api.is_linear(layer) and torch.is_tensor(output) and output.requires_grad:
            self._dtypes.add(str(output.dtype).removeprefix("torch."))


def wrapper_of(model: Any) -> str:
    if (stage := deepspeed_api.zero_stage(model)) is not None:
        return f"zero{stage}"
    return next(filter(None, map(torch_api.wrapper_name, model.modules())), "none")
