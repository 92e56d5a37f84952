"""Making the tiny checkpoints of one check, which all its ranks and runs share, without the script noticing."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import io
import logging
import random
import shutil
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy
import safetensors.torch
import torch

from samestep.credentials import hide
from samestep.records import changes
from samestep.virtual.core import ledger
from samestep.worker.compat import loading_api
from samestep.worker.refusals import Misconfigured

#: A model whose sizes the script itself spells out is left alone up to this many parameters.
MOST_UNSHRUNK = 50_000_000
#: The file in a checkpoint that says, in one sentence, what the checkpoint stands in for.
_NOTE = "change.txt"
_state = threading.local()


def is_running() -> bool:
    """Say whether the models that this thread builds and runs just now are samestep's own."""
    return getattr(_state, "running", False)


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Set aside what the script and its libraries have set up, and leave no trace in the random generators."""
    register = loading_api.plain_register_parameter(torch.nn.Module.register_parameter)
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(logging.disable, logging.root.manager.disable)
        contexts: tuple[Any, ...] = (
            mock.patch.object(_state, "running", True, create=True),
            mock.patch.object(ledger, "host", None),
            loading_api.without_zero3(),
            mock.patch.object(torch.nn.Module, "register_parameter", register),
            mock.patch.object(torch.distributed, "is_initialized", lambda: False),
            *(mock.patch.dict(hooks, clear=True) for hooks in _global_hooks()),
            warnings.catch_warnings(),
            contextlib.redirect_stderr(io.StringIO()),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.device("cpu"),
        )
        for context in contexts:
            stack.enter_context(context)
        torch.default_generator.manual_seed(0)
        torch.set_default_dtype(torch.float32)
        warnings.simplefilter("ignore")
        logging.disable(logging.ERROR)
        yield


def _global_hooks() -> list[dict[int, Any]]:
    found = vars(torch.nn.modules.module).items()
    return [hooks for name, hooks in found if name.startswith("_global_") and name.endswith("_hooks")]


def written_once(folder: Path, key: str, write: Callable[[Path], str]) -> Path:
    """Return the checkpoint that `key` describes, and note the change that it makes.

    The first process to ask has `write` fill the checkpoint and word the note. The others wait for it.
    """
    target = folder / f"tiny-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    folder.mkdir(parents=True, exist_ok=True)
    with target.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            draft = target.with_suffix(".draft")
            shutil.rmtree(draft, ignore_errors=True)  # its writer failed or was stopped
            draft.mkdir()
            with plain_torch():
                (draft / _NOTE).write_text(write(draft))
            draft.rename(target)
    changes.note((target / _NOTE).read_text())
    return target


@contextlib.contextmanager
def refusing(what: str) -> Iterator[None]:
    """Turn any failure into a refusal to shrink `what`."""
    try:
        yield
    except (Misconfigured, ImportError):  # a missing package would be missing at any size
        raise
    except Exception as error:
        advice = "give the script a small model, or pass --full-size if this one fits in memory"
        raise Misconfigured(f"cannot shrink {what} ({one_line(error)}); {advice}") from error


def save(tensors: dict[str, Any], file: Path) -> None:
    safetensors.torch.save_file(tensors, file, metadata={"format": "pt"})


def count(model: Any) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {hide(' '.join(str(error).split()))[:200]}"
