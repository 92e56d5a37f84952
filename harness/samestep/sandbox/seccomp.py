"""Making each `connect` of a command wait for the controller's decision. See seccomp_unotify(2)."""

from __future__ import annotations

import ctypes
import fcntl
import os
import platform
import re
import struct
from dataclasses import dataclass
from pathlib import Path

from samestep.sandbox import linux

#: By machine: how seccomp names it, and its numbers for `connect` and `seccomp`.
_MACHINES = {"x86_64": (0xC000003E, 42, 317), "aarch64": (0xC00000B7, 203, 277)}
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_SET_FILTER, _NEW_LISTENER, _KEEP_SPECULATION = 1, 8, 4
_RECEIVE, _SEND, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103
_CONTINUE, _REPLACE = 1, 1
_LONGEST_ADDRESS = 128


def install() -> int:
    """Filter this process and its descendants, and return the descriptor on which their calls arrive."""
    if platform.machine() not in _MACHINES:
        raise OSError(f"the system calls of {platform.machine()} are not known")
    machine, connect, seccomp = _MACHINES[platform.machine()]
    instructions = [
        (_LOAD, 0, 0, 4),
        (_JUMP_IF_EQUAL, 0, 3, machine),
        (_LOAD, 0, 0, 0),
        (_JUMP_IF_EQUAL, 0, 1, connect),
        (_RETURN, 0, 0, _NOTIFY),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *each) for each in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    return linux.call("syscall", seccomp, _SET_FILTER, _NEW_LISTENER | _KEEP_SPECULATION, program)


@dataclass(frozen=True)
class Connect:
    """A call that waits. Each method raises OSError if its caller has ended or was interrupted meanwhile."""

    listener: int
    id: int
    #: The calling thread, and its descriptor of the socket.
    thread: int
    socket: int
    address_at: int
    address_size: int

    @classmethod
    def receive(cls, listener: int) -> Connect:
        fcntl.ioctl(listener, _RECEIVE, notice := bytearray(80))
        return cls(listener, *struct.unpack_from("=QI20x3Q", notice))

    def address(self) -> bytes:
        with Path(f"/proc/{self.thread}/mem").open("rb", buffering=0) as memory:
            return os.pread(memory.fileno(), min(self.address_size, _LONGEST_ADDRESS), self.address_at)

    def protocol(self) -> str:
        """Such as TCP, TCPv6 or UDP."""
        return os.getxattr(f"/proc/{self.thread}/fd/{self.socket}", "system.sockprotoname").decode().rstrip("\0")

    def replace_socket(self, descriptor: int) -> None:
        """Give the caller another socket under the same number, with the flags of its own."""
        described = Path(f"/proc/{self.thread}/fdinfo/{self.socket}").read_text()
        flags = int(re.findall(r"^flags:\s*(\d+)", described, re.MULTILINE)[0], 8)
        os.set_blocking(descriptor, not flags & os.O_NONBLOCK)
        request = struct.pack("=Q4I", self.id, _REPLACE, descriptor, self.socket, flags & os.O_CLOEXEC)
        fcntl.ioctl(self.listener, _ADD_DESCRIPTOR, bytearray(request))

    def answer(self, error: int | None) -> None:
        """Let the call fail with `error` or, without one, go on."""
        answer = struct.pack("=QqiI", self.id, 0, -(error or 0), 0 if error else _CONTINUE)
        fcntl.ioctl(self.listener, _SEND, bytearray(answer))
