"""Keeping the rendezvous on loopback. torch's store listens on every interface, whatever address it is given."""

from __future__ import annotations

import socket
from typing import Any

from samestep.worker.compat import torch_api

_LOOPBACK = ("127.0.0.1", "localhost")
_reserved: dict[int, socket.socket] = {}


def listen(port: int = 0) -> socket.socket:
    return socket.create_server((_LOOPBACK[0], port), backlog=128)


def reserve(listener: socket.socket) -> None:
    """Hand a bound socket to the store that will ask for its port, so that nobody can take the port in between."""
    _reserved[listener.getsockname()[1]] = listener


def confine_stores() -> None:
    from torch.distributed import TCPStore

    create = TCPStore.__init__

    def create_on_loopback(store: Any, *args: Any, **kwargs: Any) -> None:
        names = ("host_name", "port", "world_size", "is_master", "timeout", "wait_for_workers", "multi_tenant")
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        if given.get("is_master") and given.get("host_name") in _LOOPBACK and not given.get("master_listen_fd"):
            try:
                listener = _reserved.pop(given["port"], None) or listen(given["port"])
            except OSError:
                pass  # this process serves the port already, or torch will report who does
            else:
                given.update(port=listener.getsockname()[1], master_listen_fd=listener.detach())
                given.update(torch_api.store_options_for_socket())
        create(store, **given)

    TCPStore.__init__ = create_on_loopback
