"""Runs a command as on a machine that allows less: `python restricted.py HOW[,HOW] COMMAND...`.

`no-namespaces` refuses `unshare`, as Docker does, and `no-landlock` refuses Landlock. `user` makes root an ordinary
user, who can still reach the folders in RESTRICTED_NEEDS.
"""

import ctypes
import errno
import os
import platform
import stat
import struct
import sys
from pathlib import Path

from samestep.sandbox import linux

NOBODY, SECOND_GROUP = 65534, 4242
_CALLS = {"no-namespaces": {"x86_64": 272, "aarch64": 97}.get(platform.machine()), "no-landlock": 444}


def prefix(*hows):
    return [sys.executable, __file__, ",".join(hows)]


def refuse(number):
    steps = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (6, 0, 0, 0x50000 | errno.EPERM), (6, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *step) for step in steps))
    linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
    linux.call("prctl", 22, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0)


def become_user(needs):
    """In mounts of its own, each closed folder on the way to what the user needs is replaced by an open one."""
    linux.call("unshare", 0x20000)
    linux.call("mount", None, "/", None, linux.MS_REC | linux.MS_PRIVATE, None)
    folder, opened = Path.cwd(), {need: os.open(need, os.O_PATH) for need in needs}
    for need in needs:
        for parent in reversed(need.parents):
            if parent.exists() and not parent.stat().st_mode & stat.S_IXOTH:
                linux.mount("tmpfs", parent, "mode=755")
        if not need.exists():
            need.mkdir(parents=True)
            linux.bind(Path(f"/proc/self/fd/{opened[need]}"), need)
    os.chdir(folder)
    os.setgroups([SECOND_GROUP])
    os.setgid(NOBODY)
    os.setuid(NOBODY)


if __name__ == "__main__":
    for how in filter(None, sys.argv[1].split(",")):
        if how in _CALLS:
            refuse(_CALLS[how])
        elif os.geteuid() == 0:
            own = [sys.prefix, sys.base_prefix, str(Path(__file__).parents[2])]
            become_user([Path(need) for need in (*own, *os.environ["RESTRICTED_NEEDS"].split(os.pathsep))])
    os.execvp(sys.argv[2], sys.argv[2:])
