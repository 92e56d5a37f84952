"""Building a root that shows all the user's files, and keeps each change to them in the scratch folder."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
import shutil
import socket
from pathlib import Path

from samestep.sandbox import linux
from samestep.sandbox.copies import copy_place, copy_working_directory, entries_of, inside, make_folder
from samestep.sandbox.plan import Plan, devices

_KERNEL_FOLDERS = (Path("/proc"), Path("/sys"), Path("/dev"))
_MNT_DETACH = 2


def prepare(plan: Plan) -> None:
    """Put into the upper layer what an overlay could not. Call this before the user namespace hides who owns a file."""

    def needs_copy(path: Path) -> bool:
        with contextlib.suppress(OSError):
            found = path.lstat()
            # An ordinary user's namespace knows one user and one group, and overlays copy no file of any other.
            is_foreign = os.geteuid() != 0 and (found.st_uid, found.st_gid) != (os.geteuid(), os.getegid())
            is_beside_mount = path in _holding_mounts() or (path.parent in _holding_mounts() and not path.is_dir())
            return (is_foreign or is_beside_mount) and os.access(path, os.W_OK)
        return False

    for number, place in enumerate(map(Path, plan.places)):
        if not any(map(place.is_relative_to, _KERNEL_FOLDERS)):
            (copy_place if number else copy_working_directory)(plan.files, place, needs_copy)
    for path in map(Path, plan.mapped):  # so that it can be made even in a folder of root's
        make_folder(plan.files, next(parent for parent in path.parents if os.path.isdir(parent)))  # noqa: PTH112
    make_folder(plan.files, Path("/etc"))
    known = [f"{address} {name}" for name, addresses in plan.hosts.items() for address in addresses]
    own = Path("/etc/hosts").read_bytes() if Path("/etc/hosts").exists() else b""
    lines = ["127.0.0.1 localhost", f"127.0.0.1 {socket.gethostname()}", *known, ""]
    inside(plan.files, "/etc/hosts").write_bytes("\n".join(lines).encode() + own)
    inside(plan.files, "/etc/resolv.conf").write_text("nameserver 127.0.0.1\nsearch .\n")


def switch_root(plan: Plan) -> None:
    """Make the new root this process's own. It must have its own mount namespace, and be in the new pid namespace."""
    _mount_points()  # read before the mounts below, or each folder beside the scratch folder would get an overlay
    linux.call("mount", None, "/", None, linux.MS_REC | linux.MS_PRIVATE, None)
    scratch = Path(plan.scratch)
    root, memory = _made(scratch / "root"), _made(scratch / "memory")
    linux.mount("tmpfs", memory)
    in_memory, on_disk = _Layers(_made(memory / "files"), memory), _Layers(plan.files, scratch)
    layers = on_disk if on_disk.are_supported() else in_memory
    if layers is in_memory:
        shutil.copytree(plan.files, in_memory.upper, symlinks=True, dirs_exist_ok=True)
    linux.bind(layers.upper, root)
    _show_entries(Path("/"), root, layers)
    _show_kernel(root, in_memory)
    for folder in map(Path, plan.writable):
        # Without the mounts below it, of which the new root is one.
        linux.call("mount", folder, _made(inside(root, folder)), None, linux.MS_BIND, None)
    for layer in (plan.files, root, memory, scratch / "work"):  # the command must not meet its own layers
        linux.mount("tmpfs", inside(root, layer), "size=4k")
    os.chdir(root)
    linux.call("pivot_root", ".", ".")
    linux.call("umount2", ".", _MNT_DETACH)
    # Only now, when both ends lie in overlays, so that neither the new path nor a write through it lasts.
    for path, local in sorted((Path(path), Path(local)) for path, local in plan.mapped.items()):
        if not path.exists():
            _made(path.parent)
            path.mkdir() if local.is_dir() else path.touch()
        linux.bind(local, path)


class _Layers:
    """Mounts overlays whose upper layers lie in one tree."""

    def __init__(self, upper: Path, beside: Path) -> None:
        self.upper = upper
        self._work = (beside / f"work/{number}" for number in itertools.count())

    def are_supported(self) -> bool:
        """NFS cannot be an upper layer, and neither can a container's own overlay."""
        lower, upper = (_made(next(self._work)) for _ in range(2))
        try:
            os.setxattr(upper, "user.samestep", b"")
            self._mount(lower, upper, lower)
        except OSError:
            return False
        return True

    def show(self, folder: Path, root: Path) -> None:
        make_folder(self.upper, folder)
        self._mount(folder, inside(self.upper, folder), _made(inside(root, folder)))

    def _mount(self, lower: Path, upper: Path, target: Path) -> None:
        with contextlib.ExitStack() as opened:
            # `volatile` spares the disk a sync of what is about to be removed.
            options = ["userxattr", "volatile"]
            for role, folder in (("lower", lower), ("upper", upper), ("work", _made(next(self._work)))):
                opened.callback(os.close, descriptor := os.open(folder, os.O_PATH))
                options.append(f"{role}dir=/proc/self/fd/{descriptor}")  # a name may hold commas and colons
            linux.mount("overlay", target, ",".join(options))


def _show_entries(folder: Path, root: Path, layers: _Layers) -> None:
    """Rebuild a folder entry by entry. In a user namespace, one with a mount below it cannot be a lower layer."""
    make_folder(layers.upper, folder)
    # A folder may be entered although it cannot be listed, as /home on many clusters.
    known = [folder / own.name for own in inside(layers.upper, folder).iterdir()]
    leading = [path for path in (*_mount_points(), *_holding_mounts()) if path.parent == folder != path]
    for entry in sorted({*entries_of(folder), *known, *leading} - {*_KERNEL_FOLDERS}):
        target = inside(root, entry)
        if os.path.lexists(target) and not target.is_dir():
            continue
        if os.path.islink(entry):  # noqa: PTH114 - these three never raise
            target.symlink_to(entry.readlink())
        elif os.path.isfile(entry):  # noqa: PTH113
            target.touch()
            linux.bind_read_only(entry, target)
        elif os.path.isdir(entry) and entry in _holding_mounts():  # noqa: PTH112
            _show_entries(entry, root, layers)
        elif os.path.isdir(entry):  # noqa: PTH112
            try:
                layers.show(entry, root)
            except OSError:  # a few file systems, such as FAT, cannot be a lower layer
                linux.bind_read_only(entry, _made(target))


def _show_kernel(root: Path, in_memory: _Layers) -> None:
    proc, system, dev = (_made(inside(root, folder)) for folder in _KERNEL_FOLDERS)
    linux.mount("proc", proc)
    for settings in filter(Path.exists, (proc / name for name in ("sys", "sysrq-trigger", "irq", "bus"))):
        linux.bind_read_only(settings, settings)
    linux.bind_read_only(Path("/sys"), system)
    for device in devices():
        target = inside(root, device)
        target.mkdir() if device.is_dir() else target.touch()
        linux.bind_read_only(device, target)  # that keeps its mode and owner, and lets it be written
    linux.mount("devpts", _made(dev / "pts"), "newinstance,ptmxmode=0666")
    streams = {name: f"/proc/self/fd/{number}" for number, name in enumerate(("stdin", "stdout", "stderr"))}
    for name, link in {"ptmx": "pts/ptmx", "fd": "/proc/self/fd", **streams}.items():
        (dev / name).symlink_to(link)
    in_memory.show(Path("/dev/shm"), root)  # CUDA can pin shared memory only if no disk is behind it


@functools.cache
def _mount_points() -> set[Path]:
    """The mounts as they were before the first of the sandbox's own."""
    escaped = (line.split(b" ")[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    return {Path(os.fsdecode(re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), path))) for path in escaped}


@functools.cache
def _holding_mounts() -> set[Path]:
    return {parent for point in _mount_points() for parent in point.parents}


def _made(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder
