"""Giving a command users, mounts, processes and a network of its own. This needs Linux 5.12 and no privileges."""

from __future__ import annotations

import fcntl
import os
import socket
import struct
from pathlib import Path

from samestep.sandbox import linux, overlays
from samestep.sandbox.plan import Plan

_NEW_MOUNTS, _NEW_IPC, _NEW_USERS, _NEW_PIDS, _NEW_NETWORK = 0x20000, 0x8000000, 0x10000000, 0x20000000, 0x40000000
_CAP_SYS_ADMIN = 21
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def enter(plan: Plan) -> None:
    """Return in the first process of the new namespaces. When that one ends, the kernel ends all others."""
    overlays.prepare(plan)
    _unshare()
    linux.end_with_parent()
    if first := os.fork():
        os.close(0)  # the controller waits for the child's answer on it, or for its end
        status = os.waitstatus_to_exitcode(os.waitpid(first, 0)[1])
        os._exit(status if status >= 0 else 128 - status)
    linux.end_with_parent()
    overlays.switch_root(plan)
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    linux.prctl(linux.PR_CAPBSET_DROP, _CAP_SYS_ADMIN)  # or root could make a read-only mount writable


def _unshare() -> None:
    """Everyone stays who they are. Only a process outside may map more ids than one, so a helper writes the maps."""
    waiting, ready = os.pipe()
    if not (helper := os.fork()):
        status = 1
        try:
            os.close(ready)
            os.read(waiting, 1)
            _map_ids(Path(f"/proc/{os.getppid()}"))
            status = 0
        finally:
            os._exit(status)
    try:
        linux.call("unshare", _NEW_USERS | _NEW_MOUNTS | _NEW_PIDS | _NEW_NETWORK | _NEW_IPC)
    finally:
        os.close(ready)
        os.close(waiting)
        has_failed = os.waitpid(helper, 0)[1]
    if has_failed:
        raise OSError("the users of a new namespace cannot be mapped")


def _map_ids(process: Path) -> None:
    if os.geteuid() == 0:  # root works on everyone's files
        for name in ("uid_map", "gid_map"):
            ranges = (line.split() for line in Path("/proc/self", name).read_text().splitlines())
            (process / name).write_text("".join(f"{first} {first} {count}\n" for first, _, count in ranges))
        return
    (process / "setgroups").write_text("deny")
    for name, own in (("uid_map", os.geteuid()), ("gid_map", os.getegid())):
        (process / name).write_text(f"{own} {own} 1")
