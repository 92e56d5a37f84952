"""One object for each device that a tensor can be on, so that the hot path can compare devices with `is`."""

from __future__ import annotations

from typing import Any

import torch

from samestep.records.layout import MAX_GPUS

#: A `torch.device`.
Device = Any

CPU: Device = torch.device("cpu")
META: Device = torch.device("meta")
CUDA: list[Device] = [torch.device("cuda", index) for index in range(MAX_GPUS)]
