"""The places where libraries look for flash attention: its own packages, and kernels from the Hugging Face Hub."""

from __future__ import annotations

import importlib
import re
from types import ModuleType

from samestep.virtual.core.refusals import refused_class
from samestep.virtual.stand_ins import packages

#: Each module of `flash_attn` that exists here, with the module of this folder that implements it.
_MODULES = {
    "": "flash_interface",
    "flash_attn_interface": "flash_interface",
    "bert_padding": "flash_helpers",
    "layers": None,
    "layers.rotary": "flash_helpers",
    "ops": None,
    "ops.triton": None,
    "ops.triton.rotary": None,
    "ops.triton.cross_entropy": "flash_helpers",
    "losses": None,
    "losses.cross_entropy": "flash_helpers",
    "utils": None,
    "utils.distributed": "flash_distributed",
}
#: Models import these whenever the package is there, whether or not they go on to use them.
_REFUSED = {"layers.rotary": ["RotaryEmbedding"], "ops.triton.rotary": ["apply_rotary"]}
_HUB_NAME = re.compile(r"[^/]+/(vllm-)?flash-attn[234]?")


def _fill(module: ModuleType) -> None:
    path = module.__name__.partition(".")[2]
    if implementation := _MODULES[path]:
        packages.export(module, implementation)
    if path in ("bert_padding", "layers.rotary") and packages.is_installed(
        "einops"
    ):  # programs import these from there
        vars(module).update(
            {name: getattr(importlib.import_module("einops"), name) for name in ("rearrange", "repeat")}
        )
    for name in _REFUSED.get(path, ()):
        advice = 'Load the model with attn_implementation="sdpa".'
        setattr(module, name, refused_class(f"{module.__name__}.{name}", advice))


_PACKAGE = packages.Package("flash_attn", "2.8.3", _fill, tuple(_MODULES))


def _fill_third_generation(module: ModuleType, *, has_sinks: bool = False) -> None:
    packages.export(module, "flash_3_interface")
    without_sinks = importlib.import_module(f"{__package__}.flash_3_interface").without_sinks
    for name in () if has_sinks else ("flash_attn_func", "flash_attn_varlen_func"):
        setattr(module, name, without_sinks(getattr(module, name)))


def provide_if_missing() -> None:
    if not packages.is_installed("flash_attn"):
        packages.provide(_PACKAGE)


def provide(*, only_if_installed: bool = False) -> None:
    """Stand in for `flash_attn`, and for FlashAttention-3 only where it is installed, since libraries prefer it."""
    if not only_if_installed or packages.is_installed("flash_attn"):
        packages.provide(_PACKAGE)
    if packages.is_installed("flash_attn_interface"):
        packages.provide(packages.Package("flash_attn_interface", "3.0.0", _fill_third_generation, (), is_listed=False))


def is_hub_kernel(repository: str) -> bool:
    return bool(_HUB_NAME.fullmatch(repository))


def hub_kernel(repository: str) -> ModuleType:
    """Return what stands in for the flash attention of that repository."""
    module = ModuleType(repository)
    if repository.endswith("2") or not repository[-1].isdigit():
        packages.export(module, "flash_interface")
    else:
        _fill_third_generation(module, has_sinks="/vllm-" in repository or repository.endswith("4"))
    return module
