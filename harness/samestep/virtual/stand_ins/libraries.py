"""Compiled GPU code is the one thing that virtual devices cannot run. This module puts each stand-in in its place."""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from samestep.records import changes
from samestep.virtual.core import patching, violations
from samestep.virtual.core.refusals import Refused, refuse, sentence
from samestep.virtual.stand_ins import flash_packages, hub_kernels, liger_package, packages, triton_package

_ENVIRONMENT = {
    "TORCHDYNAMO_DISABLE": "1",
    "TRITON_INTERPRET": "1",
    "DS_ACCELERATOR": "cuda",  # DeepSpeed would otherwise ask the driver
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


@functools.cache
def _say_that_compile_is_eager() -> None:
    print("samestep: torch.compile runs eagerly on virtual GPUs", file=sys.stderr)
    changes.note("torch.compile ran eagerly, so nothing was compiled.")


def has_skipped_compiling() -> bool:
    return bool(_say_that_compile_is_eager.cache_info().currsize)


def _compile_eagerly(model: Any = None, **options: Any) -> Any:
    if model is None:
        return _compile_eagerly
    if isinstance(model, sys.modules["torch"].nn.Module):
        _say_that_compile_is_eager()
        return importlib.import_module("torch._dynamo").disable(model)  # the same wrapper that compiling returns

    # Libraries decorate functions at import that most programs never call.
    @functools.wraps(model)
    def eager(*args: Any, **kwargs: Any) -> Any:
        _say_that_compile_is_eager()
        return model(*args, **kwargs)

    return eager


def _adjust_extension_builder(builder: ModuleType) -> None:
    os.environ["SAMESTEP_CUDA_VERSION"] = sys.modules["torch"].version.cuda
    vars(builder)["CUDA_HOME"] = str(Path(__file__).parent / "toolkit")
    load = builder.load

    @functools.wraps(load)
    def load_without_kernels(name: str, sources: Any, *args: Any, **kwargs: Any) -> Any:
        if any(str(source).endswith(".cu") for source in ([sources] if isinstance(sources, str) else sources)):
            refuse(f"The CUDA extension {name}", "Use the equivalent in plain torch.")()
        return load(name, sources, *args, **kwargs)

    vars(builder)["load"] = load_without_kernels


class _NoKernels:
    def __getattr__(self, name: str) -> Any:
        return refuse("This release of bitsandbytes, which has no CPU kernels,", "Use a newer one.")


@contextlib.contextmanager
def _unimportable(name: str) -> Iterator[None]:
    modules: dict[str, Any] = sys.modules
    if name in modules and modules[name] is None:  # an import further out has hidden it already
        yield
        return
    loaded, modules[name] = modules.get(name), None
    try:
        yield
    finally:
        del modules[name]
        modules.update({name: loaded} if loaded else {})


def _later(module: str, function: str) -> Callable[[ModuleType], None]:
    """Return a function of this folder without importing its module yet, which needs torch or NumPy."""
    return lambda target: getattr(importlib.import_module(f"{__package__}.{module}"), function)(target)


@contextlib.contextmanager
def _importing_bitsandbytes(package: ModuleType) -> Iterator[None]:
    importlib.import_module("torch")
    # It picks its CPU or CUDA library at import. On some CPUs it would fetch a kernel from the hub, or advise to.
    logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(lambda record: "kernels" not in str(record.msg))
    devices = importlib.import_module("samestep.virtual.core.devices")
    with devices.hidden(), _unimportable("kernels"), _unimportable("triton"):
        yield
    if not (Path(package.__path__[0]) / "backends/cpu").is_dir():
        package.functional.lib = _NoKernels()
    _later("paged_memory", "stand_in")(package.functional)


def explain(error: BaseException) -> str | None:
    """Return the refusal behind an error, in whatever a library has wrapped it, or None if there is none."""
    chain = violations.chain(error)
    if refused := next((link for link in chain if isinstance(link, Refused)), None):
        return str(refused)
    if isinstance(error, ImportError) and (error.name or "").partition(".")[0] in packages.provided:
        return sentence(f"This part of {error.name} ({error})", "Turn off the option that needs it.")
    return None


@functools.cache
def prepare_real_gpus() -> None:
    """What is made up on a laptop is made up here too unless it is installed, so that a command gets one verdict."""
    flash_packages.provide_if_missing()
    liger_package.provide()


@functools.cache
def prepare() -> None:
    """Set up the environment and the import hooks. This needs no torch, and must precede every library's import."""
    os.environ.update(_ENVIRONMENT)
    flash_packages.provide()
    liger_package.provide()
    if triton_package.provide():
        patching.after_import("triton.runtime.driver", _later("triton_interpreter", "replace_driver"))
        patching.after_import("triton.runtime.autotuner", _later("triton_interpreter", "skip_benchmarks"))
        patching.after_import("triton.runtime.interpreter", _later("triton_interpreter", "adjust"))
        for name in ("libdevice", "cuda.libdevice"):
            patching.after_import(f"triton.language.extra.{name}", _later("triton_numbers", "fill_libdevice"))
        for name in ("cross_entropy", "geglu", "rms_norm", "rope", "swiglu"):
            patching.after_import(f"liger_kernel.ops.{name}", _later("liger_kernels", "stand_in"))
    # These find out whether they have Triton by importing it.
    patching.after_import("torch.utils._triton", lambda module: setattr(module, "has_triton_package", lambda: False))
    for name in ("torch.utils.flop_counter", "deepspeed"):
        patching.around_import(name, lambda module: _unimportable("triton"))
    patching.around_import("bitsandbytes", _importing_bitsandbytes)
    patching.after_import("deepspeed.ops.op_builder.builder", _later("deepspeed_ops", "stand_in"))
    patching.after_import("kernels", hub_kernels.stand_in)


def install() -> None:
    import torch

    from samestep.virtual.stand_ins import torchscript

    prepare()
    logging.getLogger("torch.utils.flop_counter").addFilter(lambda record: "triton not found" not in str(record.msg))
    torch.compile = functools.wraps(torch.compile)(_compile_eagerly)
    torchscript.install()
    patching.after_import("torch.utils.cpp_extension", _adjust_extension_builder)
