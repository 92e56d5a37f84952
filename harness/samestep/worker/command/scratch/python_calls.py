"""The functions of `os` and `io` that take a path, rewritten to work on the overlay."""

# This module lies below pathlib, and reaches the real files through `posix`, which stays unpatched.
# ruff: noqa: PTH100, PTH112, PTH113, PTH118

import contextlib
import functools
import io
import os
import posix
import shutil
import stat
import sys
from collections.abc import Callable
from errno import EEXIST, EINVAL, EISDIR, ENOTDIR, ENOTEMPTY
from types import ModuleType
from typing import Any

from samestep.worker.command.scratch.overlay import (
    OVERLAY,
    as_seen,
    changing,
    claim,
    detach,
    hide,
    listdir,
    locate,
    mode_of,
    slot_for,
    this_thread,
)

_READERS = ("stat", "lstat", "access", "readlink", "chdir", "statvfs", "listxattr", "getxattr")
_WRITERS = ("chmod", "chown", "utime", "truncate", "setxattr", "removexattr")
_STACK = f"{os.path.realpath(sys.prefix)}/lib/"
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


def _is_untouched_stack(path: Any) -> bool:
    """Imports look at installed files tens of thousands of times, and scripts rarely change those."""
    shared = f"{path}/"[: len(_STACK)]
    return _STACK.startswith(shared) and not mode_of(OVERLAY.root + shared[:-1])


def _os_open(path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
    if not flags & WRITING and _is_untouched_stack(path):
        return posix.open(path, flags, mode)
    place = locate(path, dir_fd, not flags & (os.O_NOFOLLOW | os.O_EXCL))
    if not flags & WRITING or place.passes or stat.S_ISFIFO(mode_of(place.actual)):
        this_thread.expected = True
        return posix.open(place.actual, flags, mode)
    with changing():
        if not flags & os.O_CREAT:
            os.lstat(place.path)  # raises if the file is missing
        return posix.open(claim(place.path, not flags & os.O_TRUNC), flags, mode)


def _io_open(real: Callable[..., Any], file: Any, *args: Any, opener: Any = None, **kwargs: Any) -> Any:
    this_thread.expected = True  # an opener keeps the file's `name`, but the audit hook then sees the real path
    return real(file, *args[:6], opener=(*args[6:], opener)[0] or functools.partial(_os_open, mode=0o666), **kwargs)


def _on_path(name: str, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> Any:
    """Call the function `name` of `os`, which reads or changes one existing entry."""
    call = getattr(posix, name)
    if isinstance(path, int) or (name in _READERS and _is_untouched_stack(path)):
        return call(path, *args, **kwargs)
    place = locate(path, dir_fd, name not in ("lstat", "readlink") and kwargs.get("follow_symlinks", True))
    if name in _READERS or place.passes:
        return call(os.fsencode(place.actual) if isinstance(path, bytes) else place.actual, *args, **kwargs)
    with changing():
        if stat.S_ISDIR(os.lstat(place.path).st_mode) and place.real and name not in ("truncate", "link"):
            return None  # the script sees the real folder's attributes
        return call(claim(place.path), *args, **kwargs)


def _create(make: Callable[[str], None], path: Any, dir_fd: int | None = None) -> None:
    place = locate(path, dir_fd, follow=False)
    if place.passes or (place.real and any(folder.startswith(f"{place.path}/") for folder in OVERLAY.real_folders)):
        this_thread.expected = True
        return make(place.actual)
    with changing():
        if os.path.lexists(place.path):
            raise OSError(EEXIST, os.strerror(EEXIST))
        return make(claim(place.path))


def _remove(folder: bool, path: Any, *, dir_fd: int | None = None) -> None:
    if (place := locate(path, dir_fd, follow=False)).passes:
        return (posix.rmdir if folder else posix.unlink)(place.actual)
    with changing():
        if stat.S_ISDIR(os.lstat(place.path).st_mode) != folder:
            raise OSError(ENOTDIR if folder else EISDIR, os.strerror(ENOTDIR if folder else EISDIR))
        if folder and listdir(place.path):
            raise OSError(ENOTEMPTY, os.strerror(ENOTEMPTY))
        return hide(place.path)


def _rename(src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
    source, target = locate(src, src_dir_fd, False), locate(dst, dst_dir_fd, False)
    if source.passes and target.passes:
        return posix.rename(source.actual, target.actual)
    with changing():
        folder = stat.S_ISDIR(os.lstat(source.path).st_mode)
        if source == target:
            return None
        if target.path.startswith(f"{source.path}/"):
            raise OSError(EINVAL, os.strerror(EINVAL))
        crossing = source.passes or target.passes  # the two may lie on different file systems
        if (mode := mode_of(target.actual)) and (folder or crossing or stat.S_ISDIR(mode)):
            _remove(folder, target.path)
        if crossing and folder:
            _create(posix.mkdir, target.path)
            shutil.copytree(source.path, target.path, symlinks=True, dirs_exist_ok=True)
            return shutil.rmtree(source.path)
        if crossing:
            shutil.copy2(source.path, target.path, follow_symlinks=False)
        else:
            posix.rename(detach(source.path), (claim if folder else slot_for)(target.path))
        return posix.unlink(source.actual) if source.passes else hide(source.path)


class _Entry:
    """What `os.scandir` yields for a folder in the overlay. `os.DirEntry` itself cannot be constructed."""

    def __init__(self, folder: Any, resolved: str, name: Any) -> None:
        self.name, self.path = name, name if isinstance(folder, int) else os.path.join(folder, name)
        self.stat = functools.partial(os.stat, full := f"{resolved}/{os.fsdecode(name)}")
        self.is_symlink, self.is_junction = functools.partial(os.path.islink, full), lambda: False
        self.is_dir = lambda follow_symlinks=True: os.path.isdir(full) and (follow_symlinks or not self.is_symlink())
        self.is_file = lambda follow_symlinks=True: os.path.isfile(full) and (follow_symlinks or not self.is_symlink())

    def __fspath__(self) -> Any:
        return self.path


class _Entries(map, contextlib.AbstractContextManager):  # type: ignore[type-arg]
    close = __exit__ = lambda *_: None


def _scandir(path: Any = None) -> Any:
    if _is_untouched_stack(path):
        return posix.scandir(path)
    place = locate(".", path) if isinstance(path, int) else locate(path := "." if path is None else path)
    if place.real and not place.own and (isinstance(path, int) or os.path.abspath(path) == place.path):
        return posix.scandir(path)
    return _Entries(functools.partial(_Entry, path, place.path), listdir(path))


class _Replacement:
    """A function that, like the built-in one it replaces, pickles by name and does not bind as a method."""

    def __init__(self, module: ModuleType, name: str, call: Callable[..., Any]) -> None:
        functools.update_wrapper(self, getattr(module, name))
        self.__module__, self._name, self._call = module.__name__, name, call

    def __reduce__(self) -> str:
        return self._name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._call(*args, **kwargs)
        except OSError as error:
            error.filename = os.fspath(args[0]) if args and isinstance(args[0], str | os.PathLike) else error.filename
            raise
        finally:
            this_thread.expected = False


def install() -> None:
    """Put the replacements wherever the standard library holds the originals."""
    calls: dict[str, Callable[..., Any]] = {"open": _os_open, "rename": _rename, "replace": _rename}
    calls.update(listdir=listdir, scandir=_scandir, getcwd=lambda: as_seen(posix.getcwd()))
    calls["mkdir"] = lambda path, mode=0o777, dir_fd=None: _create(lambda to: posix.mkdir(to, mode), path, dir_fd)
    calls["symlink"] = lambda src, dst, *_, dir_fd=None, **__: _create(lambda to: posix.symlink(src, to), dst, dir_fd)
    calls["link"] = lambda src, dst, **_: _create(lambda to: _on_path("link", src, to), dst)
    calls |= {name: functools.partial(_remove, name == "rmdir") for name in ("remove", "unlink", "rmdir")}
    calls |= {name: functools.partial(_on_path, name) for name in _READERS + _WRITERS if hasattr(os, name)}
    swaps = {id(getattr(os, name)): _Replacement(os, name, call) for name, call in calls.items()}
    swaps[id(io.open)] = _Replacement(io, "open", functools.partial(_io_open, io.open))
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        able.update([swaps[id(call)] for call in able if id(call) in swaps])
    # These have taken their own references: pathlib's accessor in Python 3.10, and glob's helper in 3.13.
    owners = list(map(sys.modules.get, ("os", "io", "builtins", "bz2", "tarfile", "tokenize", "pathlib", "glob")))
    owners += [getattr(module, name, None) for module in owners for name in ("_NormalAccessor", "_StringGlobber")]
    for owner in filter(None, owners):
        for name, value in list(vars(owner).items()):
            if swap := swaps.get(id(value.__func__ if isinstance(value, staticmethod) else value)):
                setattr(owner, name, swap)
