"""torch, across its releases."""

from __future__ import annotations

from typing import Any


def store_options_for_socket() -> dict[str, Any]:
    """What a TCPStore needs in order to take a bound socket. Before torch 2.8, only its older server does."""
    import torch  # the fork server imports this module before it sets up the devices

    return {"use_libuv": False} if torch.__version__ < "2.8" else {}
