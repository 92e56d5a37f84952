"""Keeping the rendezvous on loopback. torch's store listens on every interface, whatever address it is given."""

from __future__ import annotations

import contextlib
import socket
from pathlib import Path
from typing import Any

from samestep.worker.compat import torch_api

_LOOPBACK = ("127.0.0.1", "localhost")
_reserved: dict[int, socket.socket] = {}
_port_folder: list[Path] = []


def listen(port: int = 0) -> socket.socket:
    return socket.create_server((_LOOPBACK[0], port), backlog=128)


def reserve(listener: socket.socket) -> None:
    """Hand a bound socket to the store that will ask for its port, so that nobody can take the port in between."""
    _reserved[listener.getsockname()[1]] = listener


def use_private_ports(folder: Path) -> None:
    """Give each port that a run's stores ask for another, so that two runs of one command can meet no conflict."""
    _port_folder.append(folder)


def _private_port(port: int) -> int:
    """The first process to ask chooses. The link that holds its choice is made in one move."""
    if not port or not _port_folder:
        return port
    link = _port_folder[0] / f"port-{port}"
    if not link.is_symlink():
        with listen() as listener, contextlib.suppress(FileExistsError):
            link.symlink_to(str(_known_port(listener.getsockname()[1])))
    return int(str(link.readlink()))


def _known_port(port: int) -> int:
    """A port that really is in use stands for itself, for the processes that are told of it."""
    for folder in _port_folder:
        with contextlib.suppress(FileExistsError):
            (folder / f"port-{port}").symlink_to(str(port))
    return port


def confine_stores() -> None:
    from torch.distributed import TCPStore

    create = TCPStore.__init__

    def create_on_loopback(store: Any, *args: Any, **kwargs: Any) -> None:
        names = ("host_name", "port", "world_size", "is_master", "timeout", "wait_for_workers", "multi_tenant")
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        if _port_folder and not given.get("master_listen_fd"):  # all ranks are on this machine, whatever name they use
            given.update(host_name=_LOOPBACK[0], port=_private_port(given["port"]))
        if given.get("is_master") and given.get("host_name") in _LOOPBACK and not given.get("master_listen_fd"):
            try:
                listener = _reserved.pop(given["port"], None) or listen(given["port"])
            except OSError:
                pass  # this process serves the port already, or torch will report who does
            else:
                given.update(port=_known_port(listener.getsockname()[1]), master_listen_fd=listener.detach())
                given.update(torch_api.store_options_for_socket())
        create(store, **given)

    TCPStore.__init__ = create_on_loopback
