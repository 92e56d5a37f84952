"""Keeping a checked command from changing the user's files: its changes go to a scratch folder."""

# ruff: noqa: PTH103, PTH109, PTH111, PTH118

import os
import re
from collections.abc import Sequence
from pathlib import Path

from samestep.virtual.core import patching
from samestep.worker.command.scratch import native_calls, python_calls
from samestep.worker.command.scratch.overlay import OVERLAY

_CACHE_VARIABLES = "HF_(HUB|DATASETS|MODULES)_CACHE|TORCH_EXTENSIONS_DIR|(TORCHINDUCTOR|TRITON)_CACHE_DIR"


def _pass_caches(_: object = None) -> None:
    """Let the libraries' caches of downloads and compiled code be written for real."""
    cache = os.getenv("XDG_CACHE_HOME") or "~/.cache"
    hub, torch = os.getenv("HF_HOME") or f"{cache}/huggingface", os.getenv("TORCH_HOME") or f"{cache}/torch"
    folders = [f"{hub}/{name}" for name in ("hub", "datasets", "modules", "xet", "assets", "metrics", "evaluate")]
    folders += [f"{torch}/hub", f"{torch}/kernels", f"{cache}/torch_extensions", "~/.triton", "~/nltk_data"]
    for folder in folders + [value for name, value in os.environ.items() if re.fullmatch(_CACHE_VARIABLES, name)]:
        folder = os.path.join(os.path.realpath(os.path.expanduser(folder)), "")
        # A cache that was pointed at the project itself would leave the project unprotected.
        if folder not in OVERLAY.real_folders and not f"{os.getcwd()}/".startswith(folder):
            OVERLAY.real_folders.append(folder)


def install(folder: Path, passthrough: Sequence[str]) -> None:
    """Redirect this process's changes to files into `folder`, except those below a folder in `passthrough`."""
    OVERLAY.folder = os.path.realpath(folder)
    OVERLAY.root = f"{OVERLAY.folder}/files"
    os.makedirs(OVERLAY.root, exist_ok=True)
    OVERLAY.real_folders.extend(
        f"{os.path.realpath(path)}/" for path in ("/dev", "/proc", OVERLAY.folder, *passthrough)
    )
    _pass_caches()
    patching.after_import("huggingface_hub", _pass_caches)  # scripts set HF_HOME just before this import
    os.environ["HF_HUB_DISABLE_XET"] = "1"  # that downloader writes from native code, also to a script's `cache_dir`

    python_calls.install()
    native_calls.install()
