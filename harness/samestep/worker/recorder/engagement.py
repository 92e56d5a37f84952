"""Evidence that the mode which was asked for is the one that ran."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
import torch.distributed as dist

from samestep.records.trace import Engagement
from samestep.worker.compat import peft_api
from samestep.worker.recorder.wrappers import Wrapper, local_part, world_size


class EngagementWatch:
    """Watches the first step for what wraps the model, how it is split, and the types that it computes in."""

    def __init__(self, wrapper: Wrapper, policy: Any) -> None:
        self._wrapper = wrapper
        self._policy = policy
        self._dtypes: set[str] = set()
        layers = filter(peft_api.is_linear, policy.modules())
        self._hooks = [layer.register_forward_hook(self._note_output) for layer in layers]

    def result(self, trainable_elements: int, stepped_elements: int, batch_devices: int) -> Engagement:
        for hook in self._hooks:
            hook.remove()
        parameters = list(self._wrapper.model.parameters())
        return Engagement(
            world_size=world_size(),
            backend=str(dist.get_backend()) if dist.is_initialized() else None,
            wrapper=self._wrapper.name,
            resident_elements=sum(local_part(weight).numel() for weight in parameters),
            elements=self._wrapper.elements(),
            trainable_elements=trainable_elements,
            stepped_elements=stepped_elements,
            quantized_layers=dict(Counter(filter(None, map(_quantization, self._policy.modules())))),
            adapter_layers=sum("lora_A" in module._modules for module in self._policy.modules()),
            compute_dtypes=sorted(self._dtypes),
            dora_layers=sum(bool(getattr(layer, "lora_magnitude_vector", None)) for layer in self._policy.modules()),
            attention=getattr(getattr(self._policy, "config", None), "_attn_implementation", None),
            tensor_shards=max(map(self._wrapper.tensor_shards, parameters)),
            least_copies=min(map(self._wrapper.copies, parameters)),
            batch_devices=batch_devices,
        )

    def _note_output(self, layer: Any, inputs: Any, output: Any) -> None:
        if torch.is_tensor(output):  # a router may derive from a linear layer, and return several results
            self._dtypes.add(str(output.dtype).removeprefix("torch."))


def _quantization(layer: Any) -> str | None:
    """By what the layer holds: a bitsandbytes layer that was never moved to a device is not quantized yet."""
    if not type(layer).__module__.startswith("bitsandbytes"):
        return None
    state = getattr(layer.weight, "quant_state", None) or getattr(layer, "quant_state", None)
    if state is not None:
        return str(state.quant_type)
    return "int8" if layer.weight.dtype == torch.int8 else None
