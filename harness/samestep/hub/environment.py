"""The variables that send a command's libraries to the gateway."""

from __future__ import annotations

import os
from collections.abc import Mapping


def variables(port: int, inherited: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Return what to add to a command's environment, so that it talks to the gateway at `port` and to no other host."""
    address = f"http://127.0.0.1:{port}"
    unproxied = ",".join(filter(None, [inherited.get("no_proxy") or inherited.get("NO_PROXY"), "127.0.0.1"]))
    return {
        "HF_ENDPOINT": address,
        "HF_INFERENCE_ENDPOINT": address,
        "no_proxy": unproxied,
        "NO_PROXY": unproxied,
        # Xet has servers of its own, and hf_transfer retries a withheld file for a long time.
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_ENABLE_HF_TRANSFER": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_UPDATE_CHECK": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        # transformers would ask a Space to convert a model, which opens a pull request.
        "DISABLE_SAFETENSORS_CONVERSION": "1",
        # The gateway decides when the Hub is too slow. A client that gave up first would retry for minutes.
        "HF_HUB_ETAG_TIMEOUT": "3600",
        "HF_HUB_DOWNLOAD_TIMEOUT": "3600",
    }
