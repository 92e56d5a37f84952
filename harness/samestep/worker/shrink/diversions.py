"""Shrinking the models of an unmodified command as they load. Importing this imports neither torch nor transformers."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from samestep.virtual.core.patching import after_import
from samestep.worker.compat.loading_api import VALUE_HEAD_MODULES
from samestep.worker.shrink import guard

#: The module, class and method of each call that is diverted, and the function that gets it.
_DIVERSIONS = (
    ("transformers.configuration_utils", "PretrainedConfig", "from_pretrained", "configs.read_config"),
    ("transformers.models.auto.configuration_auto", "AutoConfig", "from_pretrained", "configs.read_config"),
    ("transformers.models.auto.auto_factory", "_BaseAutoModelClass", "from_pretrained", "loading.load_any_model"),
    ("transformers.modeling_utils", "PreTrainedModel", "from_pretrained", "loading.load_model"),
    ("transformers.modeling_utils", "PreTrainedModel", "__init__", "loading.build_model"),
    ("transformers.integrations.peft", "PeftAdapterMixin", "load_adapter", "adapters.load_adapter"),
    ("transformers.trainer", "Trainer", "__init__", "quantized.make_trainer"),
    ("peft.peft_model", "PeftModel", "from_pretrained", "adapters.load_adapter"),
    ("peft.peft_model", "PeftModel", "load_adapter", "adapters.load_adapter"),
    ("diffusers.models.modeling_utils", "ModelMixin", "from_pretrained", "diffusion.load_model"),
    ("diffusers.pipelines.pipeline_utils", "DiffusionPipeline", "from_pretrained", "diffusion.load_pipeline"),
    *((module, "PreTrainedModelWrapper", "from_pretrained", "loading.load_with_head") for module in VALUE_HEAD_MODULES),
)


def install(folder: Path) -> None:
    """Shrink every model that this process loads. All processes of a check keep their tiny checkpoints in `folder`.

    In a hollow run the models keep their size, and their checkpoints hold only shapes.
    """
    for module in dict.fromkeys(row[0] for row in _DIVERSIONS):
        after_import(module, functools.partial(_divert_all, folder.absolute()))
    after_import("diffusers.configuration_utils", functools.partial(_divert_constructors, folder.absolute()))


def guard_memory(limit_bytes: int) -> None:
    """Refuse to go on once the parameters that this process holds take more than `limit_bytes`."""
    after_import("torch", functools.partial(guard.watch_parameters, limit_bytes))


def _divert_all(folder: Path, module: ModuleType) -> None:
    for name, owner, method, handler in _DIVERSIONS:
        if name == module.__name__ and method in vars(getattr(module, owner, object)):
            _divert(folder, getattr(module, owner), method, handler)


def _divert(folder: Path, owner: Any, method: str, handler: str) -> None:
    original = vars(owner)[method]
    diverted = _diverted(folder, getattr(original, "__func__", original), handler)
    setattr(owner, method, classmethod(diverted) if isinstance(original, classmethod) else diverted)


def _divert_constructors(folder: Path, module: ModuleType) -> None:
    """Every model of diffusers decorates its constructor with this function, which notes its arguments."""
    register = module.register_to_config
    vars(module)["register_to_config"] = lambda init: _diverted(folder, register(init), "diffusion.build_model")


def _diverted(folder: Path, function: Callable[..., Any], handler: str) -> Callable[..., Any]:
    module, name = handler.split(".")

    @functools.wraps(function)
    def diverted(*args: Any, **kwargs: Any) -> Any:
        # The handlers import the libraries, which are still half imported when their methods are diverted.
        handle = getattr(importlib.import_module(f"{__package__}.{module}"), name)
        return handle(folder, function, *args, **kwargs)

    return diverted
