"""What a process of a checked command sets up as it starts, before it has imported torch."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from samestep.records.job import Job
from samestep.virtual.core import patching
from samestep.worker import loopback, refusals, trackers
from samestep.worker.hooks import around
from samestep.worker.reporter import Reporter
from samestep.worker.shrink import diversions

if TYPE_CHECKING:
    from samestep.worker.observer import Observer

#: A checked process spends most of its short life importing, which makes no garbage but sets off many collections.
_ALLOCATIONS_PER_COLLECTION = 200_000
_HOOKED_LIBRARIES = (
    *("transformers", "accelerate", "deepspeed", "torchdata", "datasets", "safetensors.torch", "diffusers"),
    *("lightning", "pytorch_lightning", "lightning_fabric"),
)


class Checking:
    """Shrinks the models of one process, and has it recorded once it imports torch."""

    def __init__(self, job: Job, reporter: Reporter) -> None:
        self._job, self._reporter = job, reporter
        is_spawned = "--multiprocessing-fork" in sys.orig_argv
        self._is_launched = "RANK" in os.environ and "WORLD_SIZE" in os.environ and not is_spawned
        self._observer: Observer | None = None
        self._refuse_more_ranks(int(os.environ.get("LOCAL_WORLD_SIZE") or 1))
        if job.layout.gpu_memory is None:  # garbage that waits longer would count against a limit
            gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
        folder = reporter.folder
        recording = Path(job.source or folder.recording)
        refusals.listeners.append(reporter.failed)
        trackers.install()
        for library in _HOOKED_LIBRARIES:
            patching.around_import(library, _import_torch_first)
        loopback.use_private_ports(folder.scratch)
        if not job.command.full_size:
            # Another stack may not read the configs that this one writes.
            diversions.install(recording / f"models-{zlib.crc32(sys.prefix.encode())}")
        if not job.is_hollow:
            diversions.guard_memory(job.command.parameter_bytes)

    def equip(self, torch: ModuleType) -> None:
        from samestep.worker.fit.observer import observer_for

        def join(original: Callable[..., Any], size: int, *args: Any, **kwargs: Any) -> Any:
            self._refuse_more_ranks(size)
            return original(size, *args, **kwargs)

        def spawn(
            original: Callable[..., Any], function: Any, args: Any = (), nprocs: int = 1, *rest: Any, **kwargs: Any
        ) -> Any:
            self._refuse_more_ranks(nprocs)
            return original(function, args, nprocs, *rest, **kwargs)

        around(torch.distributed.distributed_c10d, "_new_process_group_helper", join)
        around(torch.multiprocessing, "spawn", spawn)
        with refusals.own_work("attach to torch"):
            self._observer = observer_for(self._job, self._reporter, is_launched=self._is_launched)

    def before_exit(self, is_clean: bool) -> None:
        if self._observer:
            self._observer.before_exit(is_clean=is_clean)

    def _refuse_more_ranks(self, ranks: int) -> None:
        if ranks > (gpus := self._job.layout.gpus):
            advice = f"give --gpus {ranks}, or write {{gpus}} in the command where it says how many to start"
            self._reporter.send("misconfigured", f"the command starts {ranks} ranks on {gpus} GPU(s); {advice}")
            self._reporter.wait_to_be_stopped()


def _import_torch_first(library: ModuleType) -> contextlib.AbstractContextManager[None]:
    """The observer hooks into the libraries when torch is imported, which it cannot do to a half-imported module."""
    with contextlib.suppress(ImportError):
        importlib.import_module("torch")
    return contextlib.nullcontext()
