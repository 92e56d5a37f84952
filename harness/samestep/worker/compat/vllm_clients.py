"""TRL's client of a vLLM server. A checked run reaches only a server of its own, and gets one if it starts none."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import os
import re
import subprocess
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from samestep.records import changes
from samestep.records.job import RUN_FOLDER_VARIABLE
from samestep.virtual.core.patching import after_import
from samestep.worker.hooks import around
from samestep.worker.refusals import Unsupported

_CLIENTS = ("trl.extras.vllm_client", "trl.generation.vllm_client")
_SERVING = re.compile(r"vllm[-_]serve\b|vllm\.entrypoints")
#: Says that a process of the run is a server, or is about to be.
_MARK = "vllm-server"


def note_server(scratch: Path) -> None:
    """Call as a process starts, which is long before any trainer has loaded its libraries."""
    if any(map(_SERVING.search, sys.orig_argv)):
        (scratch / _MARK).touch()


def redirect(scratch: Path, serve_in_thread: Callable[[str], int], free_port: Callable[[], int]) -> None:
    def connect(original: Callable[..., None], client: Any, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(original).bind(client, *args, **kwargs).arguments
        port = urlsplit(given.get("base_url") or "").port or given.get("server_port") or 8000
        if not (scratch / _MARK).exists():
            changes.note("The command starts no vLLM server, so samestep started one for the trainer's model.")
            is_vllms = hasattr(client, "update_named_params")  # earlier releases bring a server of their own
            port = serve_in_thread(_model_name()) if is_vllms else _start_trls_server(free_port())
        address = {"host": "127.0.0.1", "server_port": port, **({"base_url": None} if "base_url" in given else {})}
        original(**{**given, **address})

    for name in _CLIENTS:
        after_import(name, lambda module: around(module.VLLMClient, "__init__", connect))


def _model_name() -> str:
    models = (frame.f_locals.get("model") for frame, _ in traceback.walk_stack(sys._getframe()))
    if name := next(filter(None, (getattr(model, "name_or_path", None) for model in models)), None):
        return str(name)
    raise Unsupported("samestep cannot tell which model the vLLM server has; start the server in the command")


def _start_trls_server(port: int) -> int:
    """It gets no GPU, since the cluster's server has one that is none of the command's."""
    if RUN_FOLDER_VARIABLE not in os.environ:
        raise Unsupported("this release of TRL has a vLLM server of its own, which only a command can start")
    if missing := [name for name in ("fastapi", "uvicorn") if not importlib.util.find_spec(name)]:
        raise Unsupported(f"TRL's vLLM server needs more packages; add --with {' --with '.join(missing)}")
    environment = {
        name: value for name, value in os.environ.items() if not re.search("RANK|WORLD_SIZE|FSDP|DEEPSPEED", name)
    }
    words = ["-m", "trl.scripts.vllm_serve", "--model", _model_name(), "--host", "127.0.0.1", "--port", str(port)]
    subprocess.Popen([sys.executable, *words], env=environment | {"CUDA_VISIBLE_DEVICES": ""})
    return port
