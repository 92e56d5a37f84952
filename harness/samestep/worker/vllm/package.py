"""Making `vllm` importable. Importing this imports no library.

Frameworks that merely find vLLM installed reach far into it, so it exists only for TRL, for the user's own code, and in
a process whose arguments name it.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.metadata
import re
import sys
import traceback
from collections.abc import Sequence
from types import ModuleType

from samestep.records.source import location
from samestep.virtual.stand_ins import packages

#: The release whose source the stand-in follows.
_RELEASE = "0.23.0"
#: By module of vLLM's, the module of this folder that implements it, and the names that it has.
_MODULES = {
    "": ("engine", "LLM SamplingParams RequestOutput CompletionOutput TokensPrompt"),
    "inputs": ("engine", "TokensPrompt"),
    "outputs": ("engine", "RequestOutput CompletionOutput"),
    "sampling_params": ("sampling", "SamplingParams StructuredOutputsParams GuidedDecodingParams"),
    # Some releases of TRL patch these two as they load.
    "model_executor.model_loader.weight_utils": ("", ""),
    "transformers_utils.tokenizer": ("", ""),
    "utils": ("transfer", "get_open_port get_ip"),
    "utils.network_utils": ("transfer", "get_open_port get_ip"),
    "distributed.utils": ("transfer", "StatelessProcessGroup"),
    "distributed.parallel_state": ("transfer", "get_world_group"),
    "distributed.device_communicators.pynccl": ("transfer", "PyNcclCommunicator"),
    "distributed.weight_transfer.nccl_engine": ("transfer", "NCCLWeightTransferEngine NCCLTrainerSendWeightsArgs"),
}
_PROGRAMS = dict.fromkeys(("entrypoints.cli.main", "entrypoints.openai.api_server"), f"{__package__}.server")


def provide(*, hides_installed: bool) -> None:
    if hides_installed or not packages.is_installed("vllm"):
        paths = [name.split(".") for name in (*_MODULES, *_PROGRAMS)]
        modules = {".".join(path[:length]) for path in paths for length in range(1, len(path) + 1)}
        package = packages.Package("vllm", _release(), _fill, tuple(modules), programs=_PROGRAMS, exists=_is_wanted)
        packages.provide(package)


def _release() -> str:
    """TRL chooses its calls by vLLM's release, so it is told the oldest that it supports."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for requirement in importlib.metadata.requires("trl") or ():
            if found := re.match(r"vllm\b[^;]*[>=]=([\d.]+)", requirement):
                return found[1]
    return _RELEASE


def _fill(module: ModuleType) -> None:
    implementation, names = _MODULES.get(module.__name__.partition(".")[2], ("", ""))
    for name in names.split():
        setattr(module, name, getattr(importlib.import_module(f"{__package__}.{implementation}"), name))


def _is_wanted() -> bool:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    askers = [
        location(file, 0) for file in files if not re.search(r"^<frozen|/samestep/(virtual|worker)/|/importlib/", file)
    ]
    is_trl = any(file.startswith("trl/") for file in askers[:2])  # it may ask through a function of transformers
    return is_trl or not askers or askers[0].startswith(("/", "<")) or is_asked_for(sys.orig_argv)


def is_asked_for(words: Sequence[str]) -> bool:
    """Whether a command line names vLLM, and does not switch it off."""
    line = " ".join(words)
    return "vllm" in line and not re.search(r"use[_-]vllm[ =](false|no|0)\b|--no[_-]use[_-]vllm", line, re.IGNORECASE)
