"""Keeping libraries away from compiled GPU code, the one thing that virtual devices cannot run."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from samestep.records import changes
from samestep.virtual.core import patching
from samestep.virtual.core.refusals import refuse

_ENVIRONMENT = {
    "TORCHDYNAMO_DISABLE": "1",
    "USE_HUB_KERNELS": "0",
    "DS_ACCELERATOR": "cuda",  # DeepSpeed would otherwise ask the driver
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


@functools.cache
def _say_that_compile_is_eager() -> None:
    print("samestep: torch.compile runs eagerly on virtual GPUs", file=sys.stderr)
    changes.note("torch.compile ran eagerly, so nothing was compiled.")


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
            instead = 'Use the equivalent in plain torch; for DeepSpeed\'s Adam, set "torch_adam": true in its params.'
            refuse(f"The CUDA extension {name}", instead)()
        return load(name, sources, *args, **kwargs)

    vars(builder)["load"] = load_without_kernels


class _NoKernels:
    def __getattr__(self, name: str) -> Any:
        return refuse("This release of bitsandbytes, which has no CPU kernels,", "Use a newer one.")


@contextlib.contextmanager
def _unimportable(name: str) -> Iterator[None]:
    modules: dict[str, Any] = sys.modules
    loaded, modules[name] = modules.get(name), None
    try:
        yield
    finally:
        del modules[name]
        modules.update({name: loaded} if loaded else {})


@contextlib.contextmanager
def _importing_bitsandbytes(package: ModuleType) -> Iterator[None]:
    importlib.import_module("torch")
    # It picks its CPU or CUDA library at import, and on some CPUs would fetch a kernel from the hub.
    with importlib.import_module("samestep.virtual.core.devices").hidden(), _unimportable("kernels"):
        yield
    if not (Path(package.__path__[0]) / "backends/cpu").is_dir():
        package.functional.lib = _NoKernels()
    package.functional.get_paged = refuse("A paged optimizer", "Use its plain twin: adamw_8bit for paged_adamw_8bit.")


def explain(error: BaseException) -> str | None:
    """Explain an error that comes from hiding Triton, since Python's own message does not say why it is missing."""
    hidden = sys.modules.get("triton", True) is None
    if hidden and isinstance(error, ModuleNotFoundError) and (error.name or "").partition(".")[0] == "triton":
        return "Triton kernels cannot run on samestep's virtual GPUs. Turn off the option that needs them."
    return None


@functools.cache
def prepare() -> None:
    """Set up the environment and the import hooks. This needs no torch, and must precede every library's import."""
    os.environ.update(_ENVIRONMENT)
    # Libraries use Triton whenever they can import it, and fall back to plain torch when they cannot.
    sys.modules.setdefault("triton", None)  # type: ignore[arg-type]
    patching.around_import("bitsandbytes", _importing_bitsandbytes)


def install() -> None:
    import logging

    import torch

    prepare()
    logging.getLogger("torch.utils.flop_counter").addFilter(lambda record: "triton not found" not in str(record.msg))
    torch.compile = functools.wraps(torch.compile)(_compile_eagerly)
    torch.jit._state.disable()  # scripted code would ask C++ for devices, and be told the CPU
    patching.after_import("torch.utils.cpp_extension", _adjust_extension_builder)
