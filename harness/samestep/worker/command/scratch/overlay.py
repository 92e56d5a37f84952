"""A copy-on-write overlay of the file system, so that a checked command leaves the user's files as they are.

The overlay is a tree that repeats real paths, and it holds all state, so every process of a run sees the same files.
An entry in it hides the real one, with two exceptions. A folder with the sticky bit adds to the real folder. A link
whose target starts with `_REFERENCE` stands for a real file that was renamed, or, if it dangles, for a deleted entry.
"""

# This module lies below pathlib, and reaches the real files through `posix`, which stays unpatched.
# ruff: noqa: PTH118, PTH120

import contextlib
import dataclasses
import fcntl
import os
import posix
import shutil
import stat
import sys
import threading
from collections.abc import Iterator
from errno import ELOOP, ENOENT, ENOTDIR
from typing import Any, NamedTuple

from samestep.records import changes

_NOTE = "Files that the command wrote, renamed or deleted were changed in a scratch folder only."
_REFERENCE = "/././."


@dataclasses.dataclass
class _Overlay:
    """Where this process's overlay lies."""

    #: The scratch folder, and the tree in it that repeats real paths.
    folder: str = ""
    root: str = ""
    #: The folders in which changes are made for real, each with a slash at its end.
    real_folders: list[str] = dataclasses.field(default_factory=list)


OVERLAY = _Overlay()
#: Whether this thread holds the overlay's lock, and whether its next change of a real file is meant.
this_thread = threading.local()


class Place(NamedTuple):
    """A path as the script sees it, without links, and where its content lies."""

    path: str
    actual: str
    own: bool = False  # the overlay has an entry for the path
    real: bool = True  # the real entry shows
    passes: bool = True  # changes are made for real


def mode_of(actual: str) -> int:
    try:
        return posix.lstat(actual).st_mode
    except OSError:
        return 0


def as_seen(actual: str) -> str:
    return actual[len(OVERLAY.root) :] or "/" if f"{actual}/".startswith(f"{OVERLAY.root}/") else actual


def locate(name: Any, dir_fd: int | None = None, follow: bool = True) -> Place:
    """Resolve `name` as the kernel would if the overlay were mounted."""
    if not (path := os.fsdecode(name)):
        raise OSError(ENOENT, os.strerror(ENOENT))
    if sys.platform == "darwin" and dir_fd is not None:
        path = os.path.join(os.fsdecode(fcntl.fcntl(dir_fd, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0")), path)
    if not path.startswith("/"):
        path = f"{posix.getcwd() if dir_fd is None else posix.readlink(f'/proc/self/fd/{dir_fd}')}/{path}"
    for _ in range(256):
        parts = [part for part in as_seen(path).split("/") if part not in ("", ".")]
        here, own, real, link = "", stat.S_IFDIR, True, ""
        for depth, part in enumerate(parts, 1):
            parent, here = here, f"{here}/{part}"
            if here in ("/dev", "/proc"):  # only the kernel can follow their links
                return Place(path, path)
            own = own and mode_of(OVERLAY.root + here)
            real = real and (not own or bool(own & stat.S_ISVTX))
            holder = OVERLAY.root + here if own else here
            link = posix.readlink(holder) if stat.S_ISLNK(own or (real and mode_of(here))) else ""
            if part == "..":
                path = "/".join([os.path.dirname(parent), *parts[depth:]])
                break
            if link and not link.startswith(_REFERENCE) and (follow or depth < len(parts)):
                path = os.path.join(f"{parent}/", link, *parts[depth:])
                break
        else:
            actual = link if link.startswith(_REFERENCE) and not follow else here if real else OVERLAY.root + here
            passes = f"{here}/".startswith(tuple(OVERLAY.real_folders)) or "/__pycache__/" in f"{here}/"
            return Place(here or "/", actual or "/", bool(own), real, real and passes)
    raise OSError(ELOOP, os.strerror(ELOOP))


@contextlib.contextmanager
def changing() -> Iterator[None]:
    """Keep other ranks and threads from changing the overlay, and report the change if it succeeds."""
    with contextlib.ExitStack() as stack:
        if not getattr(this_thread, "locked", False):
            lock = posix.open(f"{OVERLAY.folder}/lock", os.O_RDWR | os.O_CREAT, 0o666)
            stack.callback(posix.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # closing is not enough if a fork holds a copy
            stack.callback(setattr, this_thread, "locked", False)
            this_thread.locked = True
        yield
    changes.note(_NOTE)


def slot_for(path: str) -> str:
    """Give `path` its parent folders in the overlay, and return its place there."""
    parent = locate(os.path.dirname(path))
    if not stat.S_ISDIR(posix.stat(parent.actual).st_mode):
        raise OSError(ENOTDIR, os.strerror(ENOTDIR))
    if not parent.own:
        claim(parent.path)
    return OVERLAY.root + path


def claim(path: str, content: bool = True, refer: bool = False) -> str:
    """Make `path` safe to change or create in the overlay. With `refer`, a real file is not copied."""
    place, slot = locate(path, follow=False), slot_for(path)
    mode, draft = mode_of(place.actual), f"{OVERLAY.folder}/draft"
    if not mode and place.own:
        posix.unlink(slot)
    elif mode and place.actual != slot:
        if stat.S_ISDIR(mode):
            if not place.own:
                posix.mkdir(slot, 0o1700)
                posix.chmod(slot, mode | 0o1700)  # not every system's mkdir sets the sticky bit
            return slot
        if stat.S_ISLNK(mode) or refer:
            source = place.actual.removeprefix(_REFERENCE)
            posix.symlink(posix.readlink(source) if stat.S_ISLNK(mode) else _REFERENCE + source, draft)
        elif content:
            shutil.copy2(path, draft)
        else:
            posix.close(posix.open(draft, os.O_WRONLY | os.O_CREAT, stat.S_IMODE(mode)))
        posix.rename(draft, slot)
    return slot


def hide(path: str) -> None:
    """Mark a file or an empty folder as deleted."""
    if stat.S_ISDIR(mode_of(slot := slot_for(path))):
        for name in posix.listdir(slot):  # only the marks of deleted entries are left
            posix.unlink(f"{slot}/{name}")
        posix.rmdir(slot)
    posix.symlink(f"{_REFERENCE}{OVERLAY.folder}/deleted/entry", f"{OVERLAY.folder}/draft")
    posix.rename(f"{OVERLAY.folder}/draft", slot)


def detach(path: str) -> str:
    """Make a file or a whole folder independent of its path, without copying what may be a large checkpoint."""
    if stat.S_ISDIR(mode_of(slot := claim(path, refer=True))):
        for name in listdir(path):
            detach(f"{path}/{name}")
        posix.chmod(slot, mode_of(slot) & 0o777)
    return slot


def listdir(path: Any = None) -> list[Any]:
    place = locate(".", path) if isinstance(path, int) else locate("." if path is None else path)
    names = dict.fromkeys(posix.listdir(place.actual), True)
    for name in posix.listdir(OVERLAY.root + place.path) if place.own else ():
        names[name] = bool(mode_of(locate(f"{place.path}/{name}", follow=False).actual))
    return [os.fsencode(name) if isinstance(path, bytes) else name for name, shown in names.items() if shown]
