"""Noting which device each tensor of a step is on."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch

from samestep.records.recording import Placement
from samestep.worker.observe.parts import local_part, plain_name

#: A numbered layer, or else the module that holds the tensor, without what PEFT puts around it.
_PART = re.compile(
    r"(?:base_model\.model\.)?(.*?\.\d+(?=\.)|.*?(?=\.(?:base_layer|lora_|modules_to_save|original_module|\w+$))|.*)"
)


def module_devices(models: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    """Return the device of each part of each model. A part that is itself split has its devices joined by a plus."""
    found: dict[str, dict[str, set[str]]] = {}
    for role, model in models.items():
        for prefix, module in model.named_modules():
            own = (*module.named_parameters(prefix, recurse=False), *module.named_buffers(prefix, recurse=False))
            for name, tensor in own:
                if _has_elements(tensor) and (part := _PART.match(plain_name(name))):
                    found.setdefault(role, {}).setdefault(part[1], set()).add(str(local_part(tensor).device))
    return {role: {part: "+".join(sorted(on)) for part, on in parts.items()} for role, parts in found.items()}


def _has_elements(tensor: Any) -> bool:
    """Sharding leaves empty stand-ins wherever it likes."""
    return not torch.nn.parameter.is_lazy(tensor) and bool(local_part(tensor).numel())


class Audit:
    """Collects the placements of one step."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str, str], dict[str, None]] = {}
        self._optimizers: dict[int, Any] = {}

    def note(self, role: str, kind: str, name: str, tensor: Any) -> None:
        if _has_elements(tensor):
            self._names.setdefault((role, kind, str(local_part(tensor).device)), {})[plain_name(name)] = None

    def note_gradients(self, optimizer: Any, names: Mapping[int, str]) -> None:
        """Call as an optimizer begins its step. `names` are those of the parameters, by their identity."""
        self._optimizers[id(optimizer)] = optimizer
        for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            if parameter.grad is not None:
                self.note("optimizer", "gradient", names.get(id(parameter), "flat partition"), parameter.grad)

    def placements(self, models: Mapping[str, Any], trained: Any) -> list[Placement]:
        """Call when the step has ended. What the `trained` model holds around the others counts as the policy's."""
        seen: set[int] = set()
        for role, model in (*models.items(), ("policy", trained)):
            for kind, tensors in (("parameter", model.named_parameters()), ("buffer", model.named_buffers())):
                for name, tensor in tensors:
                    if model is not trained or id(tensor) not in seen:
                        seen.add(id(tensor))
                        self.note(role, kind, name, tensor)
        for optimizer in self._optimizers.values():
            states = (state for state in getattr(optimizer, "state", {}).values() if isinstance(state, dict))
            for index, state in enumerate(states):
                for name, value in state.items():
                    if torch.is_tensor(value) and value.dim():  # torch keeps step counters on the CPU on purpose
                        self.note("optimizer", "state", f"{name}[{index}]", value)
        return [Placement(*key, count=len(names), example=next(iter(names))) for key, names in self._names.items()]
