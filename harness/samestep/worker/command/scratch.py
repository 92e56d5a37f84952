"""A copy-on-write overlay of the file system, so that a checked command leaves the user's files as they are.

The overlay is a tree that repeats real paths, and it holds all state, so every process of a run sees the same files.
An entry in it hides the real one, with two exceptions. A folder with the sticky bit adds to the real folder. A link
whose target starts with `_REFERENCE` stands for a real file that was renamed, or, if it dangles, for a deleted entry.
"""

# This module lies below pathlib, and reaches the real files through `posix`, which it leaves unpatched.
# ruff: noqa: PTH100, PTH103, PTH109, PTH111, PTH112, PTH113, PTH116, PTH118, PTH120

import contextlib
import fcntl
import functools
import io
import os
import posix
import re
import shutil
import stat
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from errno import EEXIST, EINVAL, EISDIR, ELOOP, ENOENT, ENOTDIR, ENOTEMPTY
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from samestep.records import changes
from samestep.virtual.core import patching

_NOTE = "Files that the command wrote, renamed or deleted were changed in a scratch folder only."
_ADVICE = "It cannot redirect this call to its scratch folder. Use open, os, pathlib or shutil instead."
_REFERENCE = "/././."
_CACHE_VARIABLES = "HF_(HUB|DATASETS|MODULES)_CACHE|TORCH_EXTENSIONS_DIR|(TORCHINDUCTOR|TRITON)_CACHE_DIR"
_READERS = ("stat", "lstat", "access", "readlink", "chdir", "statvfs", "listxattr", "getxattr")
_WRITERS = ("chmod", "chown", "utime", "truncate", "setxattr", "removexattr")
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
#: Functions that open a path in native code: their name, the path's position and keyword, and what they do to it.
_NATIVE = {
    "torch": "_C.PyTorchFileWriter.__init__:1::w _C.PyTorchFileReader.__init__:1::r _C.ScriptModule.save:1:filename:w "
    "_C.import_ir_module:1::r UntypedStorage.from_file:0:filename:r from_file:0:filename:r "
    "distributed.FileStore.__init__:1:file_name:a",
    "safetensors": "serialize_file:1:filename:w safe_open:0:filename:r",
    "tokenizers": "Tokenizer.save:1:path:w Tokenizer.from_file:0:path:r models.Model.save:1:folder:w",
    "pyarrow": "memory_map:0:path:mode OSFile:0:path:mode input_stream:0:source:r output_stream:0:source:w",
    "pyarrow.ipc": "new_file:0:sink:w new_stream:0:sink:w open_file:0:source:r open_stream:0:source:r",
    "pyarrow.parquet": "ParquetWriter.__init__:1:where:w ParquetFile.__init__:1:source:r read_table:0:source:r",
    "sqlite3": "connect:0:database:a",
}
#: The audit events that change a file, with the positions of their paths.
_EVENTS = {"os.rename": (0, 1), "os.link": (0, 1), "os.symlink": (1,)} | dict.fromkeys(
    ("open", "os.remove", "os.rmdir", "os.mkdir", "os.truncate", "os.chmod", "os.chown", "os.utime"), (0,)
)
_folder = _root = ""
_real_folders: list[str] = []
_thread = threading.local()


class _Place(NamedTuple):
    """A path as the script sees it, without links, and where its content lies."""

    path: str
    actual: str
    own: bool = False  # the overlay has an entry for the path
    real: bool = True  # the real entry shows
    passes: bool = True  # changes are made for real


def _mode(actual: str) -> int:
    try:
        return posix.lstat(actual).st_mode
    except OSError:
        return 0


def _seen(actual: str) -> str:
    return actual[len(_root) :] or "/" if f"{actual}/".startswith(f"{_root}/") else actual


def _locate(name: Any, dir_fd: int | None = None, follow: bool = True) -> _Place:
    """Resolve `name` as the kernel would if the overlay were mounted."""
    path = os.fsdecode(name)
    if not path:
        raise OSError(ENOENT, os.strerror(ENOENT))
    if sys.platform == "darwin" and dir_fd is not None:
        path = os.path.join(os.fsdecode(fcntl.fcntl(dir_fd, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0")), path)
    if not path.startswith("/"):
        path = f"{posix.getcwd() if dir_fd is None else posix.readlink(f'/proc/self/fd/{dir_fd}')}/{path}"
    for _ in range(256):
        parts = [part for part in _seen(path).split("/") if part not in ("", ".")]
        here, own, real, link = "", stat.S_IFDIR, True, ""
        for depth, part in enumerate(parts, 1):
            parent, here = here, f"{here}/{part}"
            if here in ("/dev", "/proc"):  # only the kernel can follow their links
                return _Place(path, path)
            own = own and _mode(_root + here)
            real = real and (not own or bool(own & stat.S_ISVTX))
            holder = _root + here if own else here
            link = posix.readlink(holder) if stat.S_ISLNK(own or (real and _mode(here))) else ""
            if part == "..":
                path = "/".join([os.path.dirname(parent), *parts[depth:]])
                break
            if link and not link.startswith(_REFERENCE) and (follow or depth < len(parts)):
                path = os.path.join(f"{parent}/", link, *parts[depth:])
                break
        else:
            actual = link if link.startswith(_REFERENCE) and not follow else here if real else _root + here
            passes = f"{here}/".startswith(tuple(_real_folders)) or "/__pycache__/" in f"{here}/"
            return _Place(here or "/", actual or "/", bool(own), real, real and passes)
    raise OSError(ELOOP, os.strerror(ELOOP))


@contextlib.contextmanager
def _changing() -> Iterator[None]:
    """Keep other ranks and threads from changing the overlay, and report the change if it succeeds."""
    with contextlib.ExitStack() as stack:
        if not getattr(_thread, "locked", False):
            lock = posix.open(f"{_folder}/lock", os.O_RDWR | os.O_CREAT, 0o666)
            stack.callback(posix.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # closing is not enough if a fork holds a copy
            stack.callback(setattr, _thread, "locked", False)
            _thread.locked = True
        yield
    changes.note(_NOTE)


def _slot(path: str) -> str:
    """Give `path` its parent folders in the overlay, and return its place there."""
    parent = _locate(os.path.dirname(path))
    if not stat.S_ISDIR(posix.stat(parent.actual).st_mode):
        raise OSError(ENOTDIR, os.strerror(ENOTDIR))
    if not parent.own:
        _claim(parent.path)
    return _root + path


def _claim(path: str, content: bool = True, refer: bool = False) -> str:
    """Make `path` safe to change or create in the overlay. With `refer`, a real file is not copied."""
    place, slot = _locate(path, follow=False), _slot(path)
    mode, draft = _mode(place.actual), f"{_folder}/draft"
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


def _hide(path: str) -> None:
    """Mark a file or an empty folder as deleted."""
    if stat.S_ISDIR(_mode(slot := _slot(path))):
        for name in posix.listdir(slot):  # only the marks of deleted entries are left
            posix.unlink(f"{slot}/{name}")
        posix.rmdir(slot)
    posix.symlink(f"{_REFERENCE}{_folder}/deleted/entry", f"{_folder}/draft")
    posix.rename(f"{_folder}/draft", slot)


def _detach(path: str) -> str:
    """Make a file or a whole folder independent of its path, without copying what may be a large checkpoint."""
    if stat.S_ISDIR(_mode(slot := _claim(path, refer=True))):
        for name in _listdir(path):
            _detach(f"{path}/{name}")
        posix.chmod(slot, _mode(slot) & 0o777)
    return slot


def _os_open(path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
    place = _locate(path, dir_fd, not flags & (os.O_NOFOLLOW | os.O_EXCL))
    if not flags & _WRITING or place.passes or stat.S_ISFIFO(_mode(place.actual)):
        _thread.expected = True
        return posix.open(place.actual, flags, mode)
    with _changing():
        if not flags & os.O_CREAT:
            os.lstat(place.path)  # raises if the file is missing
        return posix.open(_claim(place.path, not flags & os.O_TRUNC), flags, mode)


def _io_open(real: Callable[..., Any], file: Any, *args: Any, opener: Any = None, **kwargs: Any) -> Any:
    _thread.expected = True  # an opener keeps the file's `name`, but the audit hook then sees the real path
    return real(file, *args[:6], opener=(*args[6:], opener)[0] or functools.partial(_os_open, mode=0o666), **kwargs)


def _on_path(name: str, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> Any:
    """Call the function `name` of `os`, which reads or changes one existing entry."""
    call = getattr(posix, name)
    if isinstance(path, int):
        return call(path, *args, **kwargs)
    place = _locate(path, dir_fd, name not in ("lstat", "readlink") and kwargs.get("follow_symlinks", True))
    if name in _READERS or place.passes:
        return call(os.fsencode(place.actual) if isinstance(path, bytes) else place.actual, *args, **kwargs)
    with _changing():
        if stat.S_ISDIR(os.lstat(place.path).st_mode) and place.real and name != "truncate":
            return None  # the script sees the real folder's attributes
        return call(_claim(place.path), *args, **kwargs)


def _create(make: Callable[[str], None], path: Any, dir_fd: int | None = None) -> None:
    place = _locate(path, dir_fd, follow=False)
    if place.passes or (place.real and any(folder.startswith(f"{place.path}/") for folder in _real_folders)):
        _thread.expected = True
        return make(place.actual)
    with _changing():
        if os.path.lexists(place.path):
            raise OSError(EEXIST, os.strerror(EEXIST))
        return make(_claim(place.path))


def _remove(folder: bool, path: Any, *, dir_fd: int | None = None) -> None:
    place = _locate(path, dir_fd, follow=False)
    if place.passes:
        return (posix.rmdir if folder else posix.unlink)(place.actual)
    with _changing():
        if stat.S_ISDIR(os.lstat(place.path).st_mode) != folder:
            raise OSError(ENOTDIR if folder else EISDIR, os.strerror(ENOTDIR if folder else EISDIR))
        if folder and _listdir(place.path):
            raise OSError(ENOTEMPTY, os.strerror(ENOTEMPTY))
        return _hide(place.path)


def _rename(src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
    source, target = _locate(src, src_dir_fd, False), _locate(dst, dst_dir_fd, False)
    if source.passes and target.passes:
        return posix.rename(source.actual, target.actual)
    with _changing():
        folder = stat.S_ISDIR(os.lstat(source.path).st_mode)
        if source == target:
            return None
        if target.path.startswith(f"{source.path}/"):
            raise OSError(EINVAL, os.strerror(EINVAL))
        crossing = source.passes or target.passes  # the two may lie on different file systems
        if (mode := _mode(target.actual)) and (folder or crossing or stat.S_ISDIR(mode)):
            _remove(folder, target.path)
        if crossing and folder:
            _create(posix.mkdir, target.path)
            shutil.copytree(source.path, target.path, symlinks=True, dirs_exist_ok=True)
            return shutil.rmtree(source.path)
        if crossing:
            shutil.copy2(source.path, target.path, follow_symlinks=False)
        else:
            posix.rename(_detach(source.path), (_claim if folder else _slot)(target.path))
        return posix.unlink(source.actual) if source.passes else _hide(source.path)


def _listdir(path: Any = None) -> list[Any]:
    place = _locate(".", path) if isinstance(path, int) else _locate("." if path is None else path)
    names = dict.fromkeys(posix.listdir(place.actual), True)
    for name in posix.listdir(_root + place.path) if place.own else ():
        names[name] = bool(_mode(_locate(f"{place.path}/{name}", follow=False).actual))
    return [os.fsencode(name) if isinstance(path, bytes) else name for name, shown in names.items() if shown]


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
    place = _locate(".", path) if isinstance(path, int) else _locate(path := "." if path is None else path)
    if place.real and not place.own and (isinstance(path, int) or os.path.abspath(path) == place.path):
        return posix.scandir(path)
    return _Entries(functools.partial(_Entry, path, place.path), _listdir(path))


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
            _thread.expected = False


def _native_path(path: Any, use: str) -> Any:
    """The path to give native code that reads (`r`), replaces (`w`) or updates (`a`) the file."""
    if not isinstance(path, str | os.PathLike) or re.match(r"$|:memory:|file:|\w+://", str(path)):
        return path
    place = _locate(path)
    if use == "r" or place.passes:
        return place.actual
    with _changing():
        return _claim(place.path, content=use != "w")


def _redirected(real: Any, at: int, keyword: str, use: str) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        mode = kwargs.get("mode", (*args[1:], "r")[0]).replace("b", "") if use == "mode" else use
        named = {key: _native_path(value, mode) if key == keyword else value for key, value in kwargs.items()}
        return real(*(_native_path(value, mode) if i == at else value for i, value in enumerate(args)), **named)

    return patching.stand_in(real, call) if isinstance(real, type) else functools.wraps(real)(call)


def _redirect(module: ModuleType) -> None:
    for dotted, at, keyword, use in (entry.split(":") for entry in _NATIVE[module.__name__].split()):
        *owners, name = dotted.split(".")
        with contextlib.suppress(AttributeError):  # this release has no such function
            owner = functools.reduce(getattr, owners, module)
            call = _redirected(getattr(owner, name), int(at), keyword, use)
            setattr(owner, name, staticmethod(call) if isinstance(owner, type) and at == "0" else call)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    """Stop a change to a real file that did not come through the functions above."""
    if event in _EVENTS:
        if vars(_thread).pop("expected", False) or (event == "open" and not args[2] & _WRITING):
            return
        paths = [os.fsdecode(args[at]) for at in _EVENTS[event] if not isinstance(args[at], int)]
    elif event in ("os.system", "subprocess.Popen"):
        line = " ".join(map(os.fsdecode, [args[0]] if event == "os.system" else args[1]))
        found = re.search(r"(?:^|[;&|]|sh -c)\s*(?:/\S*/)?(rm|rmdir|mv|cp|rsync|ln) ([^;&|]*)", line)
        event, paths = (found[1], re.findall(r"(?<!\S)['\"]?([^-\s'\"][^\s'\"]*)", found[2])) if found else ("", [])
        paths = paths[-1:] if event in ("cp", "rsync", "ln") else paths
    else:
        return
    for path in paths:
        if not path.startswith(f"{_folder}/") and not _locate(path, follow=event == "open").passes:
            raise RuntimeError(f"samestep stopped `{event}` from changing {path}. {_ADVICE}")


def _pass_caches(_: object = None) -> None:
    """Let the libraries' caches of downloads and compiled code be written for real."""
    cache = os.getenv("XDG_CACHE_HOME") or "~/.cache"
    hub, torch = os.getenv("HF_HOME") or f"{cache}/huggingface", os.getenv("TORCH_HOME") or f"{cache}/torch"
    folders = [f"{hub}/{name}" for name in ("hub", "datasets", "modules", "xet", "assets", "metrics", "evaluate")]
    folders += [f"{torch}/hub", f"{torch}/kernels", f"{cache}/torch_extensions", "~/.triton", "~/nltk_data"]
    for folder in folders + [value for name, value in os.environ.items() if re.fullmatch(_CACHE_VARIABLES, name)]:
        folder = os.path.join(os.path.realpath(os.path.expanduser(folder)), "")
        # A cache that was pointed at the project itself would leave the project unprotected.
        if folder not in _real_folders and not f"{os.getcwd()}/".startswith(folder):
            _real_folders.append(folder)


def install(folder: Path, passthrough: Sequence[str]) -> None:
    """Redirect this process's changes to files into `folder`, except those below a folder in `passthrough`."""
    global _folder, _root
    _folder = os.path.realpath(folder)
    os.makedirs(_root := f"{_folder}/files", exist_ok=True)
    _real_folders.extend(f"{os.path.realpath(path)}/" for path in ("/dev", "/proc", _folder, *passthrough))
    _pass_caches()
    patching.after_import("huggingface_hub", _pass_caches)  # scripts set HF_HOME just before this import
    os.environ["HF_HUB_DISABLE_XET"] = "1"  # that downloader writes from native code, also to a script's `cache_dir`

    calls: dict[str, Callable[..., Any]] = {"open": _os_open, "rename": _rename, "replace": _rename}
    calls.update(listdir=_listdir, scandir=_scandir, getcwd=lambda: _seen(posix.getcwd()))
    calls["mkdir"] = lambda path, mode=0o777, dir_fd=None: _create(lambda to: posix.mkdir(to, mode), path, dir_fd)
    calls["symlink"] = lambda src, dst, *_, dir_fd=None, **__: _create(lambda to: posix.symlink(src, to), dst, dir_fd)
    calls["link"] = lambda src, dst, **_: os.stat(src) and _create(lambda to: _on_path("link", src, to), dst)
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
    for module in _NATIVE:
        patching.after_import(module, _redirect)
    sys.addaudithook(_audit)
