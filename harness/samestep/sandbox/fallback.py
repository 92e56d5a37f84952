"""Where namespaces are not allowed: the command works in copies of its folders, and the kernel denies other writes."""

from __future__ import annotations

import ctypes
import os
import struct
from pathlib import Path

from samestep.sandbox import linux
from samestep.sandbox.copies import copy_place, copy_working_directory, link_the_rest
from samestep.sandbox.plan import Plan, devices

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _RULE_PATH_BENEATH, _SCOPE_SIGNAL = 1, 1, 2
_WRITE_FILE, _MOVE_BETWEEN_FOLDERS, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
#: The rights to remove a folder or a file, and to make each of the seven kinds of entry.
_CHANGE_ENTRIES = sum(1 << bit for bit in range(4, 13))
#: The versions of Landlock that brought each ability. Before the first of these, no file can change its folder.
_MOVES, TRUNCATES, SIGNALS = 2, 3, 6


def copy_places(plan: Plan) -> None:
    for place in plan.places[:1]:
        copy_working_directory(plan.files, Path(place))
    for place in plan.places[1:]:
        copy_place(plan.files, Path(place))
    link_the_rest(plan.files)


def landlock_version() -> int:
    return linux.call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)


def apply_landlock(plan: Plan) -> None:
    if (version := landlock_version()) < _MOVES:
        raise OSError("Landlock needs Linux 5.19")
    on_files = _WRITE_FILE | (_TRUNCATE if version >= TRUNCATES else 0)
    on_folders = on_files | _CHANGE_ENTRIES | _MOVE_BETWEEN_FOLDERS
    handled = struct.pack("=3Q", on_folders, 0, _SCOPE_SIGNAL if version >= SIGNALS else 0)
    ruleset = linux.call("syscall", _CREATE_RULESET, handled, len(handled), 0)
    # Semaphores and shared memory are files in /dev/shm, and CUDA names its threads through /proc/self.
    rights = dict.fromkeys([*map(Path, plan.writable), Path("/dev/shm")], on_folders)
    rights |= dict.fromkeys([*devices(), Path("/dev/ptmx"), Path("/dev/pts")], on_files)
    rights |= {Path("/proc"): on_files} if os.geteuid() else {}
    for path in filter(Path.exists, rights):
        descriptor = os.open(path, os.O_PATH)
        linux.call("syscall", _ADD_RULE, ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", rights[path], descriptor), 0)
        os.close(descriptor)
    linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
    linux.call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def seatbelt_profile(plan: Plan) -> str:
    """The last rule that matches decides. Seatbelt knows no host but localhost, so allowing one opens them all."""
    escaped = (folder.replace("\\", "\\\\").replace('"', '\\"') for folder in plan.writable)
    folders = " ".join(f'(subpath "{folder}")' for folder in escaped)
    network = ["(deny network-outbound)", f'(allow network-outbound (remote ip "localhost:*") {folders})']
    return "\n".join(
        [
            "(version 1)",
            "(allow default)",
            "(deny file-write*)",
            f'(allow file-write* {folders} (regex #"^/dev/(null|zero|tty.*|ptmx|fd/.*|dtracehelper)$"))',
            "(deny signal)",
            "(allow signal (target same-sandbox))",
            *([] if plan.hosts else network),
        ]
    )


def apply_seatbelt(plan: Plan) -> None:
    """This is the call that `sandbox-exec` makes."""
    problem = ctypes.c_char_p()
    if ctypes.CDLL(None).sandbox_init(os.fsencode(seatbelt_profile(plan)), ctypes.c_uint64(0), ctypes.byref(problem)):
        raise OSError(f"sandbox_init: {os.fsdecode(problem.value or b'')}")
