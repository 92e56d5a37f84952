"""An installed Triton runs its kernels in its own interpreter, under the device rule of a real launch."""

from __future__ import annotations

import functools
import importlib
import inspect
import types
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from samestep.records import changes
from samestep.virtual.core import violations
from samestep.virtual.core.refusals import Refused, sentence
from samestep.virtual.stand_ins import triton_numbers

#: Stand-ins by their kernel's full name. Each gets the size of the grid and the arguments, and says if it took them.
plain_kernels: dict[str, Callable[[int, dict[str, Any]], bool]] = {}
#: The modules whose kernels the interpreter has prepared during this launch, each with what undoes that.
_patched: dict[str, Any] = {}


class _Driver:
    """The answers about the GPU that libraries ask Triton for, often while they are imported."""

    def __init__(self) -> None:
        self.utils = self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise Refused(sentence(f"{name} of Triton's driver", "Turn off the option that needs it."))

    def get_current_device(self) -> int:
        return int(importlib.import_module("torch").cuda.current_device())

    def get_active_torch_device(self) -> Any:
        return importlib.import_module("torch").device("cuda", self.get_current_device())

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_current_target(self) -> Any:
        target = getattr(importlib.import_module("triton.backends.compiler"), "GPUTarget", types.SimpleNamespace)
        return target(backend="cuda", arch=80, warp_size=32)

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": 166912, "max_num_regs": 65536, "multiprocessor_count": 108, "warpSize": 32}

    def get_benchmarker(self) -> Any:
        return _equally_fast


def _equally_fast(*args: Any, **kwargs: Any) -> list[float]:
    """Timing the interpreter would tell nothing, so autotuning takes the first configuration."""
    return [0.0] * 3


def _require_gpu_pointers(kernel: str, arguments: dict[str, Any]) -> None:
    launches = importlib.import_module(f"{__package__}.launches")
    tensors = {name: value for name, value in arguments.items() if isinstance(value, launches.torch.Tensor)}
    launches.require_memory(kernel, list(tensors.values()))
    for name, tensor in tensors.items():
        if tensor.numel() and not tensor.is_cuda and not tensor.is_pinned():
            position = list(arguments).index(name)
            error = ValueError(f"Pointer argument (at {position}) cannot be accessed from Triton (cpu tensor?)")
            violations.report(error, kernel, f"the Triton kernel {kernel} got {name} on the CPU", [tensor])
        elif (
            tensor.numel()
            and tensor.is_cuda
            and tensor.device.index != (current := launches.torch.cuda.current_device())
        ):
            # Triton launches on the current device, whatever its pointers are.
            summary = f"the Triton kernel {kernel} ran on cuda:{current}, and got {name} on {tensor.device}"
            violations.report(RuntimeError(summary), kernel, summary, [tensor])


def _guard_launches(executor: Any) -> None:
    launch = executor.__call__

    @functools.wraps(launch)
    def launch_or_refuse(self: Any, /, *args: Any, **kwargs: Any) -> None:
        kernel = self.fn.__name__
        given = inspect.getcallargs(self.fn, *args, **{k: v for k, v in kwargs.items() if k in self.arg_names})
        _require_gpu_pointers(kernel, given)
        launches = importlib.import_module(f"{__package__}.launches")
        if launches.is_skipped(filter(launches.torch.is_tensor, given.values())):
            return
        self.grid = tuple(map(int, self.grid(given) if callable(self.grid) else self.grid))
        if (plain := plain_kernels.get(f"{self.fn.__module__}.{kernel}")) and plain(self.grid[0], given):
            return
        changes.note(f"Triton kernels of {self.fn.__module__.partition('.')[0]} ran in Triton's interpreter.")
        _patched.clear()
        try:
            with np.errstate(all="ignore"):  # masked lanes compute with anything
                launch(self, *args, **kwargs)
        except Exception as error:
            what = f"The Triton kernel {self.fn.__module__}.{kernel}, on which Triton's interpreter fails with {error},"
            raise Refused(sentence(what, "Turn off the option that launches it.")) from error

    executor.__call__ = launch_or_refuse
    # The tensors are in the host's memory already, so nothing needs to be copied there and back.
    executor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    executor._restore_args_dev = lambda *args: None


def _patch_language_once(interpreter: Any) -> None:
    """The interpreter rebinds all of `triton.language` each time a kernel calls a helper, which is most of its time."""
    patch = interpreter._patch_lang

    def patch_once(function: Any) -> Any:
        if function.__module__ not in _patched:
            _patched[function.__module__] = patch(function)
            # Older releases use a conversion that NumPy 2.4 has dropped.
            interpreter.tl.tensor.__index__ = lambda tensor: int(tensor.handle.data.item())
        return _patched[function.__module__]

    interpreter._patch_lang = patch_once


def adjust(interpreter: ModuleType) -> None:
    _patch_language_once(interpreter)
    _guard_launches(interpreter.GridExecutor)
    triton_numbers.correct(interpreter)


def replace_driver(module: ModuleType) -> None:
    driver = _Driver()
    vars(module)["_create_driver"] = lambda: driver
    module.driver.set_active(driver)


def skip_benchmarks(autotuner: ModuleType) -> None:
    autotuner.Autotuner._bench = _equally_fast
