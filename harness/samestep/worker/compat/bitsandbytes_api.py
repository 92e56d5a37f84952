"""bitsandbytes, across its releases."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import Any

from samestep.worker.refusals import Misconfigured, Unsupported


def require_support(devices: str) -> None:
    package = importlib.util.find_spec("bitsandbytes")
    if package is None or package.origin is None:
        raise Misconfigured("this stack has no bitsandbytes; add it under `stack: {packages: [...]}`")
    if devices == "virtual" and not (Path(package.origin).parent / "backends" / "cpu").is_dir():
        raise Unsupported("this release of bitsandbytes has no CPU kernels, so it needs real GPUs")


def quantization_of(layer: Any) -> str | None:
    """Tell by what the layer holds, since one that was never moved to a device is not quantized yet."""
    if not type(layer).__module__.startswith("bitsandbytes") or not hasattr(layer, "weight"):
        return None
    state = getattr(layer.weight, "quant_state", None) or getattr(layer, "quant_state", None)
    if state is not None:
        return str(state.quant_type)
    return "int8" if str(layer.weight.dtype) == "torch.int8" else None
