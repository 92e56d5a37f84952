"""The engine's own copy of a model. It changes only as vLLM's would, which is where trainers go wrong."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from samestep.records.rollouts import Origin
from samestep.virtual.core import hollow
from samestep.virtual.core.refusals import refuse
from samestep.worker.compat import loading_api
from samestep.worker.observe.generations import here
from samestep.worker.observe.meter import meter
from samestep.worker.observe.parts import host_copy, whole_part
from samestep.worker.shrink.stored import plain_torch


class EngineModel:
    """It computes in fp32, from exactly the values that it was sent."""

    def __init__(self, name: str, device: Any, options: dict[str, Any]) -> None:
        self.device = device
        # The weights are part of the engine's share of the GPU, which is booked as a whole.
        device = torch.device("cpu") if hollow.is_on else device
        with self._apart():
            transformers = importlib.import_module("transformers")
            config = transformers.AutoConfig.from_pretrained(name, **options)
            is_text = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not hasattr(config, "vision_config")
            kind = transformers.AutoModelForCausalLM if is_text else transformers.AutoModelForImageTextToText
            self._module = kind.from_pretrained(name, **options, **loading_api.dtype_argument(torch.float32)).to(device)
            self.config, ends = self._module.config, self._module.generation_config.eos_token_id
            self.end_tokens: list[int] = [ends] if isinstance(ends, int) else list(ends or ())
            self._module.generation_config = transformers.GenerationConfig()
            self._parameters = dict(self._module.named_parameters())
            self._known = self._module.state_dict(keep_vars=True)
            buffers = {name: each for name, each in self._module.named_buffers() if name in self._known}
            self._tensors = self._parameters | {n: each for n, each in buffers.items() if each.is_floating_point()}
            self._on_disk = {
                name: tensor.detach() if hollow.is_on else host_copy(tensor)
                for name, tensor in self._parameters.items()
            }
        self.origins = dict.fromkeys(self._tensors, Origin("loaded from disk as the engine started", here()))
        #: Counts the changes of the weights.
        self.revision = 0

    def load_weights(self, weights: Iterable[tuple[str, Any]]) -> set[str]:
        loaded = set()
        for name, tensor in weights:
            if name not in self._known and "rotary_emb." not in name:
                raise ValueError(f"There is no module or parameter named {name!r} in {type(self._module).__name__}")
            if name not in self._tensors:  # a tied head, or a table that the engine computes itself
                continue
            if not tensor.is_floating_point() or hasattr(tensor, "quant_state"):
                refuse("Sending quantized weights to vLLM", "Use a release of the trainer that dequantizes them.")()
            if tensor.shape != (own := self._tensors[name]).shape:
                raise AssertionError(f"Attempted to load weight ({tensor.shape}) into parameter ({own.shape})")
            self._set(name, tensor, "sent to the engine")
            loaded.add(name)
        return loaded

    def reload(self) -> None:
        for name, tensor in self._on_disk.items():
            self._set(name, tensor, "reloaded from disk")

    def discard(self) -> None:
        """Deep sleep keeps only the buffers. The pages that the parameters get on waking are blank."""
        for name, tensor in self._on_disk.items():
            self._set(name, tensor * 0, "discarded in deep sleep")

    def named_parameters(self) -> Iterator[tuple[str, Any]]:
        return iter(self._parameters.items())

    def sketches(self) -> dict[str, Any]:
        with meter.paused():
            return {name: whole_part(name, tensor).sketch() for name, tensor in self._tensors.items()}

    def run(self, prompts: list[list[int]], steps: int, choose: Callable[[Any], list[int]]) -> None:
        """Give `choose` the logits of each step, and go on from the tokens that it returns."""

        def force(_: Any, logits: Any) -> Any:
            chosen = torch.tensor(choose(host_copy(logits, torch.float32).numpy()), device=logits.device)
            return torch.zeros_like(logits).scatter(1, chosen[:, None], 1.0)

        with self._apart(), torch.no_grad(), torch.autocast("cuda", enabled=False):
            width = max(map(len, prompts))
            tokens = torch.tensor([[0] * (width - len(row)) + row for row in prompts], device=self.device)
            mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in prompts], device=self.device)
            options = {"max_new_tokens": steps, "do_sample": False, "synced_gpus": False, "eos_token_id": None}
            self._module.generate(tokens, attention_mask=mask, logits_processor=[force], **options)

    def _set(self, name: str, tensor: Any, how: str) -> None:
        with torch.no_grad(), meter.paused():
            self._tensors[name].data.copy_(tensor)
        self.origins[name] = Origin(how, here(), str(tensor.dtype).removeprefix("torch."))
        self.revision += 1

    @contextlib.contextmanager
    def _apart(self) -> Iterator[None]:
        """Neither the trainer's sharding nor the observer may take this model for one of the script's."""
        with plain_torch(), meter.paused(), torch.cuda.device(self.device if self.device.type == "cuda" else -1):
            yield
