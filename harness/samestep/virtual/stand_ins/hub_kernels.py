"""The `kernels` package, which would download compiled code from the Hugging Face Hub. Here it downloads nothing."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from samestep.records import changes
from samestep.virtual.core import patching
from samestep.virtual.core.refusals import Refused, sentence
from samestep.virtual.stand_ins import flash_packages


class NoBuild(Refused, FileNotFoundError):
    """`kernels` raises FileNotFoundError for a machine that has no build, on which libraries take their plain path."""


def _get_kernel(repo_id: str, *args: Any, **kwargs: Any) -> ModuleType:
    if flash_packages.is_hub_kernel(repo_id):
        return flash_packages.hub_kernel(repo_id)
    changes.note(f"The hub kernel {repo_id} was not loaded.")
    raise NoBuild(sentence(f"The hub kernel {repo_id}", "Turn off the option that asks for it."))


def _has_kernel(repo_id: str, *args: Any, **kwargs: Any) -> bool:
    return flash_packages.is_hub_kernel(repo_id)


def _kernelize(model: Any, *args: Any, **kwargs: Any) -> Any:
    """A hub layer must compute what the layer that it replaces does, so that layer is its plain implementation."""
    changes.note("The model kept its own layers in place of kernels from the hub.")
    return model


def stand_in(kernels: ModuleType) -> None:
    loaders = dict.fromkeys(("get_kernel", "get_locked_kernel", "load_kernel"), _get_kernel)
    patching.replace(kernels, {**loaders, "has_kernel": _has_kernel, "kernelize": _kernelize})


def stand_in_for_flash_attention(kernels: ModuleType) -> None:
    """Leave all other kernels as they are, for real GPUs."""
    real = kernels.get_kernel

    def get_kernel(repo_id: str, *args: Any, **kwargs: Any) -> Any:
        return (_get_kernel if flash_packages.is_hub_kernel(repo_id) else real)(repo_id, *args, **kwargs)

    patching.replace(kernels, {"get_kernel": get_kernel})
