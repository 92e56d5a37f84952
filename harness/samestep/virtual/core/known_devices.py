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

# C++ must never see a CUDA device, but it hands the index of a CPU device through to the dispatch mode untouched.
# So cpu:0 carries "the CPU, on purpose" and cpu:N+1 carries cuda:N. A bare `cpu` is C++ copying an input's device.
CARRIED: list[Device] = [CPU, *CUDA]
