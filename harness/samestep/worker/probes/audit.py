"""Noting which device each tensor is on."""

from __future__ import annotations

from typing import Any

import torch

from samestep.records.trace import Placement
from samestep.worker.probes.wrappers import local_part, plain_name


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
