"""The system calls of Linux that Python's library lacks. The numbers are those of the kernel's headers."""

from __future__ import annotations

import ctypes
import os
import signal
import struct
from pathlib import Path

MS_BIND, MS_REC, MS_PRIVATE = 0x1000, 0x4000, 0x40000
PR_CAPBSET_DROP, PR_SET_NO_NEW_PRIVS, _PR_SET_PDEATHSIG = 24, 38, 1
_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, _MOUNT_ATTR_RDONLY = 442, -100, 0x8000, 1
_CAPABILITY_VERSION_3 = 0x20080522

_libc = ctypes.CDLL(None, use_errno=True)

Argument = int | str | bytes | Path | ctypes.Array[ctypes.c_char] | None


def call(function: str, *arguments: Argument) -> int:
    """Call a function of the C library, and raise OSError where it fails."""
    converted = (
        ctypes.c_long(each) if isinstance(each, int) else os.fsencode(each) if isinstance(each, str | Path) else each
        for each in arguments
    )
    result: int = getattr(_libc, function)(*converted)
    if result == -1:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
    return result


def prctl(option: int, value: int) -> None:
    call("prctl", option, value, 0, 0, 0)


def mount(kind: str, target: Path, options: str | None = None) -> None:
    call("mount", kind, target, kind, 0, options)


def bind(source: Path, target: Path) -> None:
    """Show `source` at `target` too, with all that is mounted below it."""
    call("mount", source, target, None, MS_BIND | MS_REC, None)


def bind_read_only(source: Path, target: Path) -> None:
    bind(source, target)
    attributes = struct.pack("=4Q", _MOUNT_ATTR_RDONLY, 0, 0, 0)
    call("syscall", _MOUNT_SETATTR, _AT_FDCWD, target, _AT_RECURSIVE, attributes, len(attributes))


def end_with_parent() -> None:
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def drop_capabilities() -> None:
    call("capset", ctypes.create_string_buffer(struct.pack("=Ii", _CAPABILITY_VERSION_3, 0)), bytes(24))
