"""Changes to files that Python's own functions do not make. Known savers are redirected, and others are stopped."""

import contextlib
import functools
import os
import re
import sys
from types import ModuleType
from typing import Any

from samestep.virtual.core import patching
from samestep.worker.command.scratch.overlay import (
    OVERLAY,
    changing,
    claim,
    locate,
    this_thread,
)
from samestep.worker.command.scratch.python_calls import WRITING

_ADVICE = "It cannot redirect this call to its scratch folder. Use open, os, pathlib or shutil instead."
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


def _native_path(path: Any, use: str) -> Any:
    """The path to give native code that reads (`r`), replaces (`w`) or updates (`a`) the file."""
    if not isinstance(path, str | os.PathLike) or re.match(r"$|:memory:|file:|\w+://", str(path)):
        return path
    if (place := locate(path)).passes or use == "r":
        return place.actual
    with changing():
        return claim(place.path, content=use != "w")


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
        if vars(this_thread).pop("expected", False) or (event == "open" and not args[2] & WRITING):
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
        if not path.startswith(f"{OVERLAY.folder}/") and not locate(path, follow=event == "open").passes:
            raise RuntimeError(f"samestep stopped `{event}` from changing {path}. {_ADVICE}")


def install() -> None:
    for module in _NATIVE:
        patching.after_import(module, _redirect)
    sys.addaudithook(_audit)
