"""bitsandbytes, across its releases."""

from __future__ import annotations

import importlib.util
from pathlib import Path

from samestep.worker.refusals import Misconfigured, Unsupported


def require_support(devices: str) -> None:
    package = importlib.util.find_spec("bitsandbytes")
    if package is None or package.origin is None:
        raise Misconfigured("this stack has no bitsandbytes; add it under `stack: {packages: [...]}`")
    if devices == "virtual" and not (Path(package.origin).parent / "backends" / "cpu").is_dir():
        raise Unsupported("this release of bitsandbytes has no CPU kernels, so it needs real GPUs")
