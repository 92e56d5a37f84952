"""What a process of a checked command does first, to be at home in its sandbox."""

from __future__ import annotations

import errno
import hashlib
import json
import os
import shutil
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

import samestep
from samestep.records.job import Job, RunFolder
from samestep.virtual.core import patching
from samestep.worker.hooks import around
from samestep.worker.replay import alone


def settle_in(job: Job, folder: RunFolder) -> None:
    for name, value in json.loads(folder.variables.read_bytes()).items():
        os.environ.setdefault(name, value)
    if job.replay and job.replay.dealing:
        alone.arrange(job.replay)
    _keep_bytecode(Path(os.environ["SAMESTEP_BYTECODE"]))
    for name in ("rename", "replace"):
        around(os, name, _rename_by_copying)
    # Before release 2, this one call ignores HF_ENDPOINT, and so would miss the gateway.
    patching.after_import("huggingface_hub.repocard", lambda m: around(m.RepoCard, "validate", lambda *_, **__: None))
    patching.after_import("socket", lambda module: around(module, "getaddrinfo", _noting_names(folder.looked_up)))


def _keep_bytecode(folder: Path) -> None:
    """Keep the compiled modules of libraries in `folder`. Those that Python writes beside them go with the sandbox."""
    libraries = (sys.prefix, sys.base_prefix, *samestep.__path__)

    def is_library(loader: SourceFileLoader, path: object) -> bool:
        return isinstance(path, str) and path.endswith(".pyc") and loader.path.startswith(libraries)

    def kept(loader: SourceFileLoader, path: str) -> Path | None:
        if not is_library(loader, path):
            return None
        source = Path(loader.path)  # stacks share their files, and Python holds each module against this time
        key = hashlib.blake2b(source.read_bytes() + b"%d" % source.stat().st_mtime, digest_size=16).hexdigest()
        return folder / f"{key}.{Path(path).name}"

    def read(original: Callable[..., bytes], loader: SourceFileLoader, path: str) -> bytes:
        try:
            # A replay without assertions means those of the script, and need not compile every library again.
            return original(loader, path.replace(".opt-1.pyc", ".pyc") if is_library(loader, path) else path)
        except FileNotFoundError:
            if own := kept(loader, path):
                plain = own.with_name(own.name.replace(".opt-1.pyc", ".pyc"))
                return (plain if plain.exists() else own).read_bytes()
            raise

    def write(original: Callable[..., None], loader: SourceFileLoader, path: str, *args: Any, **kwargs: Any) -> None:
        original(loader, str(kept(loader, path) or path), *args, **kwargs)

    around(SourceFileLoader, "get_data", read)
    around(SourceFileLoader, "set_data", write)


def _rename_by_copying(original: Callable[..., None], src: Any, dst: Any, **folders: Any) -> None:
    """An overlay refuses to rename a folder that was there before the run, as it would between file systems."""
    try:
        original(src, dst, **folders)
    except OSError as error:
        if error.errno != errno.EXDEV or any(folders.values()) or not Path(os.fsdecode(src)).is_dir():
            raise
        if Path(os.fsdecode(dst)).is_dir():
            os.rmdir(dst)  # noqa: PTH106 - a rename replaces an empty folder, and no other
        shutil.copytree(src, dst, symlinks=True)
        shutil.rmtree(src)


def _noting_names(file: Path) -> Callable[..., Any]:
    """The kernel sees only the address that a process connects to, and users know hosts by their names."""

    def look_up(original: Callable[..., Any], host: Any, *args: Any, **kwargs: Any) -> Any:
        found = original(host, *args, **kwargs)
        if isinstance(host, str) and host:
            with file.open("a", encoding="utf-8") as names:
                names.writelines({f"{host.lower()} {entry[4][0]}\n" for entry in found})
        return found

    return look_up
