"""Weights that follow from their names and a seed, and so are the same in every process and every stack."""

from __future__ import annotations

import math
import zlib
from typing import Any

import numpy
import torch

from samestep.virtual.core import hollow

#: Larger than the usual 0.02, so that every layer shapes the loss.
_WEIGHT_SPREAD = 0.05
#: A tensor with more entries than this, such as a real vocabulary's embeddings, picks them from this many values.
_MOST_DRAWS, _CHOICES = 2**20, 2**16


def weight(name: str, shape: tuple[int, ...], seed: int) -> Any:
    """Make the weight of this name, without touching any global random generator."""
    if hollow.is_on and math.prod(shape) * torch.float32.itemsize >= hollow.LARGE:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    # RandomState's stream is frozen across numpy releases.
    draws = numpy.random.RandomState([seed, zlib.crc32(name.encode())])
    is_large = math.prod(shape) > _MOST_DRAWS
    noise = draws.standard_normal(_CHOICES if is_large else shape) * _WEIGHT_SPREAD
    is_norm_scale = len(shape) == 1 and not name.endswith("bias")
    # Exact in both 16-bit types, so that modes which cast the model start from the same weights.
    # numpy does the rounding, since a replay in fp32 turns torch's casts off.
    bits = numpy.asarray(noise + is_norm_scale, dtype="float32").view("uint32")
    bits = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
    values = torch.from_numpy(numpy.asarray(bits, dtype="uint32").view("float32").astype("float16").astype("float32"))
    return torch.from_numpy(values.numpy()[draws.randint(_CHOICES, size=shape, dtype="uint16")]) if is_large else values
