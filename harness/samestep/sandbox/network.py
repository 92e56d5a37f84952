"""Deciding on each connection of a confined command, and naming those that were blocked."""

from __future__ import annotations

import contextlib
import errno
import ipaddress
import os
import select
import socket
import struct
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from samestep.errors import Misconfigured
from samestep.records.hosts import split_port
from samestep.sandbox.plan import Plan
from samestep.sandbox.seccomp import Connect

_LISTENING = "0A"
#: The C library tries these sockets by itself, to look up users and hosts or to log, and does without them.
_SYSTEM_SOCKETS = ("/var/run/nscd/", "/run/nscd/", "/run/systemd/", "/var/lib/sss/", "/dev/log", "/tmp/nvidia-mps/")
_NO_SUCH_NAME = 0x8183


def addresses_of(allowed: Sequence[str]) -> dict[str, list[str]]:
    """Look up the hosts of `--allow-host`, since no name server can be reached from inside."""
    hosts = {}
    for name, _ in map(split_port, allowed):
        try:
            hosts[name] = sorted({str(found[4][0]) for found in socket.getaddrinfo(name, None)})
        except OSError as error:
            raise Misconfigured(f"cannot find the allowed host {name}: {error.strerror}") from None
    return hosts


class Network:
    """Serves one sandbox from a thread of the controller.

    In a network namespace nothing outside can be reached, so an allowed connection is given a socket of the host's.
    The fallback shares the host's network, so there a connection that is not allowed is made to fail.
    """

    def __init__(
        self,
        plan: Plan,
        allowed: Sequence[str],
        served: dict[str, int],
        hub_port: int,
        processes: Callable[[], list[psutil.Process]],
        looked_up: Path,
    ) -> None:
        """`looked_up` is a file in which the command's Python processes note a name and an address on each line."""
        #: Each host, with its port if the command came as far as connecting.
        self.blocked: list[str] = []
        self._plan, self._allowed, self._hub_port = plan, list(map(split_port, allowed)), hub_port
        self._processes, self._looked_up = processes, looked_up
        self._is_apart = plan.mechanism == "namespaces"
        handlers = {"connections": self._decide, "names": self._refuse_name}
        self._handlers = {served[role]: handler for role, handler in handlers.items() if role in served}
        self._stopped, self._stop = os.pipe()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def close(self) -> None:
        os.close(self._stop)
        self._thread.join()

    def _serve(self) -> None:
        poll = select.poll()
        for descriptor in (self._stopped, *self._handlers):
            poll.register(descriptor, select.POLLIN)
        try:
            while self._stopped not in (ready := dict(poll.poll())):
                for descriptor, events in ready.items():
                    if not events & select.POLLIN:
                        poll.unregister(descriptor)  # the last process has ended
                        continue
                    with contextlib.suppress(OSError):  # the caller has ended or was interrupted
                        self._handlers[descriptor](descriptor)
        finally:
            for descriptor in (self._stopped, *self._handlers):
                os.close(descriptor)

    def _block(self, name: str) -> None:
        if name not in self.blocked:
            self.blocked.append(name)

    def _refuse_name(self, descriptor: int) -> None:
        """Answer a DNS query. The allowed hosts are in the sandbox's /etc/hosts, and are never asked for."""
        with socket.socket(fileno=os.dup(descriptor)) as server:
            query, client = server.recvfrom(512)
            labels, at = [], 12
            while at < len(query) and (size := query[at]):
                labels.append(query[at + 1 : at + 1 + size].decode(errors="replace"))
                at += 1 + size
            name = ".".join(labels).lower()
            # datasets derives a further host from the address of the gateway to the Hub, and does without it.
            if (
                name
                and not name.endswith((".arpa", ".127.0.0.1"))
                and name not in (*self._plan.hosts, socket.gethostname().lower())
            ):
                self._block(name)
            server.sendto(query[:2] + struct.pack("!5H", _NO_SUCH_NAME, 1, 0, 0, 0) + query[12 : at + 5], client)

    def _decide(self, listener: int) -> None:
        call, error = Connect.receive(listener), None if self._is_apart else errno.EACCES
        try:
            error = self._error_for(call)
        finally:
            call.answer(error)

    def _error_for(self, call: Connect) -> int | None:
        address = call.address().ljust(24, b"\0")
        family, port = struct.unpack_from("=H", address)[0], struct.unpack_from("!H", address, 2)[0]
        if family == socket.AF_UNIX:
            return self._error_for_file(call, os.fsdecode(address[2:].partition(b"\0")[0]))
        if family not in (socket.AF_INET, socket.AF_INET6) or "TCP" not in call.protocol():
            return None
        host = ipaddress.ip_address(address[4:8] if family == socket.AF_INET else address[8:24])
        host = getattr(host, "ipv4_mapped", None) or host
        is_local = _is_of_this_machine(str(host))
        if is_local and not self._is_strangers(port, call.thread):
            return None
        names = self._names_of(str(host))
        if any(name in names and only in (None, port) for name, only in self._allowed):
            if self._is_apart:
                with socket.socket(family) as outside:
                    call.replace_socket(outside.fileno())
            return None
        self._block(f"[{names[0]}]:{port}" if ":" in names[0] else f"{names[0]}:{port}")
        return errno.ECONNREFUSED if is_local else errno.ENETUNREACH

    def _error_for_file(self, call: Connect, name: str) -> int | None:
        """Behind a socket file may be a daemon that acts for the command, such as Docker's."""
        if not name:
            return None
        path = Path(os.path.realpath(Path(f"/proc/{call.thread}/cwd").readlink() / name))
        if not path.is_socket() or any(map(path.is_relative_to, self._plan.writable)):
            return None
        if not name.startswith(_SYSTEM_SOCKETS):
            self._block(str(path))
            return None if self._is_apart else errno.ECONNREFUSED  # no connection passes through an overlay
        return None

    def _is_strangers(self, port: int, thread: int) -> bool:
        """Whether this port of the machine is served by a program that the command did not start."""
        if port == self._hub_port or not (sockets := _listeners("self", port)):
            return False
        if self._is_apart:
            return not _listeners(thread, port)
        for process in self._processes():
            for descriptor in Path(f"/proc/{process.pid}/fd").glob("*"):
                with contextlib.suppress(OSError):
                    if str(descriptor.readlink()) in sockets:
                        return False
        return True

    def _names_of(self, address: str) -> list[str]:
        """The names under which the command may know an address, and last the address itself."""
        lines = self._looked_up.read_text(errors="replace").splitlines() if self._looked_up.exists() else []
        noted = [name for name, _, found in (line.rpartition(" ") for line in reversed(lines)) if found == address]
        return [*noted, *(name for name, found in self._plan.hosts.items() if address in found), address]


def _is_of_this_machine(address: str) -> bool:
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as trial:
        trial.bind((address, 0))
        return True
    return False


def _listeners(process: int | str, port: int) -> set[str]:
    """The sockets that listen on a port in the network of a process, as /proc names them."""
    tables = (table.read_text() for table in Path(f"/proc/{process}/net").glob("tcp*"))
    rows = (line.split() for table in tables for line in table.splitlines() if f":{port:04X} " in line)
    return {f"socket:[{row[9]}]" for row in rows if row[3] == _LISTENING and row[1].endswith(f":{port:04X}")}
