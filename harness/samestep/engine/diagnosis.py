"""What this machine can run, and why not the rest. Nothing is built or trained."""

from __future__ import annotations

import functools
import os
import platform
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from samestep.engine.jobs import required_libraries
from samestep.engine.options import Options
from samestep.engine.target import choose_target, why_not_on_real_gpus
from samestep.errors import CannotRun, SamestepError
from samestep.host.cache import cache_folder, cache_root
from samestep.launch import capacity
from samestep.launch.gpus import driver_fault, real_gpus, why_unreachable
from samestep.launch.slurm import require_slurm
from samestep.records.layout import MODES
from samestep.sandbox.sandbox import confinement
from samestep.scenario import vocabulary
from samestep.scenario.case import Case
from samestep.scenario.load import make_case
from samestep.stacks.index import pip_sources
from samestep.stacks.provider import NotBuilt, StackProvider
from samestep.stacks.releases import list_releases
from samestep.stacks.stack import Stack


@dataclass(frozen=True)
class Ability:
    name: str
    can_run: bool
    #: Where it would run, or why it cannot.
    detail: str


class Diagnosis:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._stacks = StackProvider(may_build=False)
        self._seen: dict[str, Stack] = {}

    @functools.cached_property
    def cases(self) -> list[Ability]:
        """One for each value of the settings and options that ask something of the machine."""
        samples: dict[str, dict[str, Any]] = {
            **{name: {"trainer": name} for name in vocabulary.TRAINERS},
            **{name: {"parallelism": name} for name in MODES},
            "lora": {"adapter": "lora"},
            **{name: {"quantization": name} for name in vocabulary.QUANTIZATIONS if name != "none"},
            "4 ranks": {"parallelism": "ddp", "gpus": 4},
            "2 nodes": {"parallelism": "ddp", "nodes": 2},
        }
        return [
            *(self._ability(name, settings, "warm") for name, settings in samples.items()),
            *(self._ability(f"--launcher {name}", {"parallelism": "ddp"}, name) for name in vocabulary.LAUNCHERS),
        ]

    def commands(self) -> Iterator[Ability]:
        lacks = {
            "check": self._cache_fault or (None if confinement().mechanism else confinement().why_none),
            "--devices cuda": self._gpu_fault(),
            **({"Triton's kernels, which TRL uses on real GPUs": _compiler_fault()} if real_gpus() else {}),
            "building stacks, bisect, scan": self._cache_fault or self._index_fault,
            "bisect --repo": None if shutil.which("git") else "git is not on PATH",
            "submit": _slurm_fault(),
        }
        return (Ability(name, lack is None, lack or "") for name, lack in lacks.items())

    def machine(self) -> dict[str, str]:
        free = "" if self._cache_fault else f", {decimal(shutil.disk_usage(cache_root()).free)} free"
        return {
            "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
            "cores": str(capacity.cores()),
            "memory": decimal(capacity.memory_bytes()),
            "GPUs": ", ".join(real_gpus()) or "none",
            "-j auto": str(capacity.cases_at_once(self._options.devices)),
            "cache": f"{cache_root()}{free}",
            "sandbox": "unknown" if self._cache_fault else confinement().description,
        }

    def stacks(self) -> dict[str, dict[str, str]]:
        """The versions of those that the cases would run on, and that exist already."""
        return {name: stack.versions for name, stack in self._seen.items()} if self.cases else {}

    def _gpu_fault(self) -> str | None:
        if not real_gpus():
            return driver_fault() or "nvidia-smi lists no GPU that CUDA_VISIBLE_DEVICES allows"
        is_asked_for = self._options.devices != "virtual"  # otherwise these stacks have torch's CPU build on purpose
        return (
            next(filter(None, map(why_unreachable, self._seen.values())), None) if is_asked_for and self.cases else None
        )

    def _ability(self, name: str, keys: dict[str, Any], launcher: str) -> Ability:
        case = make_case(keys, Path.cwd())
        try:
            if self._cache_fault:
                raise CannotRun(self._cache_fault)
            return Ability(name, True, self._where(case, launcher))
        except NotBuilt as stack:
            if self._index_fault:
                return Ability(name, False, f"{stack} is not built yet: {self._index_fault}")
            is_virtual = self._options.devices == "virtual" or why_not_on_real_gpus(case, len(real_gpus()))
            return Ability(name, True, f"on {'virtual' if is_virtual else 'cuda'} devices, once {stack} is built")
        except CannotRun as error:
            return Ability(name, False, str(error))

    def _where(self, case: Case, launcher: str) -> str:
        target = choose_target(case, self._options.stack, self._stacks, self._options.devices, launcher)
        self._seen[target.stack.description] = target.stack
        if "trl" in required_libraries(case, launcher) and not target.stack.has_trl_trainer(case.settings.trainer):
            raise CannotRun(f"the TRL of {target.stack.description} has no such trainer")
        if target.shares_gpu and launcher == "deepspeed":
            raise CannotRun("it starts one rank per GPU, so its ranks cannot share one")
        devices = "one shared GPU" if target.shares_gpu else f"{target.devices} devices"
        return f"on {devices}, in {target.stack.description}"

    @functools.cached_property
    def _cache_fault(self) -> str | None:
        try:
            with tempfile.TemporaryFile(dir=cache_folder("runs"), buffering=0) as file:
                file.write(b"room")
        except CannotRun as error:
            return str(error)
        except OSError as error:
            return f"cannot write to {cache_root()}: {error.strerror}. Set SAMESTEP_CACHE to another folder"
        return None

    @functools.cached_property
    def _index_fault(self) -> str | None:
        try:
            sources = pip_sources()
            if not sources.no_index:
                list_releases("trl", sources)
        except SamestepError as error:
            return str(error)
        return None


def _compiler_fault() -> str | None:
    has_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")  # where Triton looks
    return None if has_compiler else "Triton needs a C compiler; put gcc or clang on PATH, or set CC"


def _slurm_fault() -> str | None:
    try:
        require_slurm()
    except CannotRun as error:
        return str(error)
    return None
