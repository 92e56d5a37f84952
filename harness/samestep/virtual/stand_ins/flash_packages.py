"""The places where libraries look for flash attention: its own packages, and kernels from the Hugging Face Hub."""

from __future__ import annotations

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
}
#: Models import these whenever the package is there, whether or not they go on to use them.
_REFUSED = {"layers.rotary": ["RotaryEmbedding"], "ops.triton.rotary": ["apply_rotary"]}
_HUB_NAME = re.compile(r"[^/]+/(vllm-)?flash-attn[234]?")


def _fill(module: ModuleType) -> None:
    path = module.__name__.partition(".")[2]
    if implementation := _MODULES[path]:
        packages.export(module, implementation)
    for name in _REFUSED.get(path, ()):
        advice = 'Load the model with attn_implementation="sdpa".'
        setattr(module, name, refused_class(f"{module.__name__}.{name}", advice))


def _fill_third_generation(module: ModuleType) -> None:
    packages.export(module, "flash_3_interface")


def provide(*, only_if_installed: bool = False) -> None:
    """Stand in for `flash_attn`, and for FlashAttention-3 only where it is installed, since libraries prefer it."""
    if not only_if_installed or packages.is_installed("flash_attn"):
        packages.provide(packages.Package("flash_attn", "2.8.3", _fill, tuple(_MODULES)))
    if packages.is_installed("flash_attn_interface"):
        packages.provide(packages.Package("flash_attn_interface", "3.0.0", _fill_third_generation, (), is_listed=False))


def is_hub_kernel(repository: str) -> bool:
    return bool(_HUB_NAME.fullmatch(repository))


def hub_kernel(repository: str) -> ModuleType:
    """Return what stands in for the flash attention of that repository."""
    module = ModuleType(repository)
    packages.export(module, "flash_3_interface" if repository.endswith(("3", "4")) else "flash_interface")
    return module
