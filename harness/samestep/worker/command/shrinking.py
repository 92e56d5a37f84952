"""Shrinking the models of an unmodified command as they load. Importing this imports neither torch nor transformers."""

from __future__ import annotations

import functools
import importlib
from pathlib import Path
from types import ModuleType
from typing import Any

from samestep.virtual.core.patching import after_import
from samestep.worker.compat import loading_api


def install(folder: Path) -> None:
    """Shrink every model that this process loads. All processes of a check keep their tiny checkpoints in `folder`."""

    def divert(owner: Any, method: str, handler: str) -> None:
        """Send the calls of a method to a handler, which is imported only once the libraries are whole."""
        original = vars(owner)[method]
        function = getattr(original, "__func__", original)

        @functools.wraps(function)
        def diverted(*args: Any, **kwargs: Any) -> Any:
            module, name = handler.split(".")
            handle = getattr(importlib.import_module(f"{__package__}.{module}"), name)
            return handle(folder, function, *args, **kwargs)

        setattr(owner, method, classmethod(diverted) if isinstance(original, classmethod) else diverted)

    def divert_configs(module: ModuleType) -> None:
        divert(loading_api.config_class(module), "from_pretrained", "shrink_loading.read_config")

    def divert_auto_configs(module: ModuleType) -> None:
        divert(module.AutoConfig, "from_pretrained", "shrink_loading.read_config")

    def divert_models(module: ModuleType) -> None:
        divert(module.PreTrainedModel, "from_pretrained", "shrink_loading.load_model")

    after_import("transformers.configuration_utils", divert_configs)
    after_import("transformers.models.auto.configuration_auto", divert_auto_configs)
    after_import("transformers.modeling_utils", divert_models)


def guard_memory(limit_bytes: int) -> None:
    """Refuse to go on once the parameters that this process holds take more than `limit_bytes`."""
