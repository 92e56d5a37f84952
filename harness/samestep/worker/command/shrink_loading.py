"""What happens in place of transformers' `from_pretrained`, for configs and for models."""

from __future__ import annotations

import copy
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import transformers

from samestep.records import changes
from samestep.worker.command.shrink_checkpoints import written_once
from samestep.worker.compat import loading_api
from samestep.worker.models import shrink, shrink_trial, tiny


def read_config(folder: Path, read: Callable[..., Any], cls: Any, *args: Any, **kwargs: Any) -> Any:
    result = read(cls, *args, **kwargs)
    config = result[0] if isinstance(result, tuple) else result
    if not shrink.is_tiny(config):
        shrink.shrink(config)
    return result


def load_model(
    folder: Path, load: Callable[..., Any], cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any
) -> Any:
    name = str(pretrained_model_name_or_path)
    hub = {key: kwargs[key] for key in loading_api.HUB_ARGUMENTS if kwargs.get(key) is not None}
    config = kwargs.pop("config", None)
    if not isinstance(config, transformers.PretrainedConfig):
        held = {key: kwargs.pop(key) for key in loading_api.LOADER_ARGUMENTS if key in kwargs}
        config, kwargs = cls.config_class.from_pretrained(config or name, return_unused_kwargs=True, **kwargs)
        kwargs.update(held)
    generation = transformers.utils.cached_file(
        name, "generation_config.json", _raise_exceptions_for_missing_entries=False, **hub
    )

    def write(target: Path) -> None:
        with shrink_trial.plain_torch():
            plain = copy.deepcopy(config)
            plain._attn_implementation = "eager"
            model = cls(plain)
            weights = {key: tiny._weight(key, tuple(value.shape), 0) for key, value in model.named_parameters()}
            safetensors.torch.save_file(weights, target / "model.safetensors", metadata={"format": "pt"})
            config.to_json_file(target / "config.json")
        if generation:
            shutil.copyfile(generation, target / "generation_config.json")

    checkpoint = written_once(folder, f"{name} {cls.__name__} {config.to_json_string()}", write)
    kwargs = {key: value for key, value in kwargs.items() if key not in loading_api.FILE_ARGUMENTS}
    model = load(cls, str(checkpoint), *args, config=config, **kwargs)
    model.name_or_path = model.config.name_or_path = name
    changes.note(f"The model {name} was shrunk, and its weights were made up.")
    return model
