"""Noting which device each tensor is on."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch

from samestep.records.trace import Placement
from samestep.worker.recorder.wrappers import local_part, plain_name

#: A numbered layer, or else the module that holds the tensor, without what PEFT puts around it.
_PART = re.compile(
    r"(?:base_model\.model\.)?(.*?\.\d+(?=\.)|.*?(?=\.(?:base_layer|lora_|modules_to_save|original_module|\w+$))|.*)"
)


def module_devices(models: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    """By role and part. A part that is itself split has its devices joined by a plus."""
    found: dict[str, dict[str, set[str]]] = {}
    for role, model in models.items():
        for prefix, module in model.named_modules():
            own = (*module.named_parameters(prefix, recurse=False), *module.named_buffers(prefix, recurse=False))
            for name, tensor in own:
                if (local := local_part(tensor)).numel() and (part := _PART.match(plain_name(name))):
                    found.setdefault(role, {}).setdefault(part[1], set()).add(str(local.device))
    return {role: {part: "+".join(sorted(on)) for part, on in parts.items()} for role, parts in found.items()}


class Audit:
    def __init__(self) -> None:
        self._names: dict[tuple[str, str, str], dict[str, None]] = {}

    def note(self, role: str, kind: str, name: str, tensor: Any) -> None:
        local = local_part(tensor)
        if local.numel():  # sharding leaves empty stand-ins wherever it likes
            self._names.setdefault((role, kind, str(local.device)), {})[plain_name(name)] = None

    def note_model(self, role: str, model: Any) -> None:
        for name, parameter in model.named_parameters():
            self.note(role, "parameter", name, parameter)
        for name, buffer in model.named_buffers():
            self.note(role, "buffer", name, buffer)

    def note_state(self, optimizer: Any) -> None:
        for index, state in enumerate(optimizer.state.values()):
            for name, value in state.items():
                # torch keeps step counters on the CPU on purpose.
                if isinstance(value, torch.Tensor) and value.dim():
                    self.note("optimizer", "state", f"{name}[{index}]", value)

    def placements(self) -> list[Placement]:
        return [Placement(*key, count=len(names), example=next(iter(names))) for key, names in self._names.items()]
