"""What happens when a command loads a transformers model, or builds one from a config."""

from __future__ import annotations

import copy
import inspect
import json
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import transformers

from samestep.virtual.core import hollow
from samestep.worker.compat import loading_api
from samestep.worker.refusals import Misconfigured
from samestep.worker.shrink import architecture, configs, fields, quantized
from samestep.worker.shrink.checkpoints import Blueprint
from samestep.worker.shrink.stored import (
    MOST_UNSHRUNK,
    count,
    is_running,
    plain_torch,
    refusing,
    save,
    written_once,
)

#: The name that the script gave, by the path of the checkpoint that is loaded for it.
_names: dict[str, str] = {}


def load_any_model(folder: Path, load: Callable[..., Any], cls: Any, *args: Any, **kwargs: Any) -> Any:
    """Stand in for `from_pretrained` of an Auto class, which can fail in many words before it reads the config."""
    try:
        return load(cls, *args, **kwargs)
    except (OSError, ValueError) as error:
        name, hub = args[0] if args else kwargs.get("pretrained_model_name_or_path"), configs.hub_arguments(kwargs)
        if isinstance(error, Misconfigured) or name is None or kwargs.get("config") is not None:
            raise
        if any(configs.fetch(name, file, hub) for file in ("config.json", "adapter_config.json")):
            raise
        raise configs.Unfetchable.of(name, error) from None


def load_model(
    folder: Path, load: Callable[..., Any], cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any
) -> Any:
    """Stand in for `PreTrainedModel.from_pretrained`: the real loader runs, on a tiny checkpoint."""
    if pretrained_model_name_or_path is None:  # the script brings the weights itself
        return load(cls, None, *args, **kwargs)
    if kwargs.get("gguf_file"):
        raise Misconfigured("cannot shrink a GGUF file; name the model's original repository, or pass --full-size")
    name, options = _behind_adapter(str(pretrained_model_name_or_path), kwargs)
    hub = configs.hub_arguments(options)
    config = _take_config(cls, name, options)
    if configs.source_name(config) == name and Path(name).is_dir() and not configs.fetch(name, "config.json", hub):
        # The library has fallen back on a class's defaults.
        raise configs.Unfetchable.of(name, FileNotFoundError("the folder has no config.json"))
    if _has_fitting_weights(name, config, hub, options.get("variant")):
        _names[name] = name
        return load(cls, pretrained_model_name_or_path, *args, **kwargs)

    own = inspect.signature(cls.__init__).parameters
    blueprint = Blueprint(cls, args, {key: value for key, value in options.items() if key in own})
    full = configs.at_full_size(config)
    with refusing(name):
        config = _small(full, name)
    remember = quantized.load_in_place_of(name, config, options)
    # Without a file of its own, the generation settings come from the published config. No size is read from it.
    files = [path for file in ("config.json", "generation_config.json") if (path := configs.fetch(name, file, hub))]

    def write(target: Path) -> str:
        with refusing(name):
            weights = blueprint.make_weights(config, _seed(full))
            save(weights, target / "model.safetensors")
            shrunk = "kept its size" if hollow.is_on else blueprint.try_out(blueprint.load(load, config, weights), full)
        config.to_json_file(target / "config.json")
        for path in files:
            shutil.copyfile(path, target / path.name)
        if architecture.is_tiny(full):
            return f"The model {name} has no weights at hand, so they were made up."
        return f"The model {name} {shrunk}, and its weights were made up."

    checkpoint = str(written_once(folder, repr([name, *map(str, files), blueprint.key(full, config)]), write))
    _names[checkpoint] = name
    options = {key: value for key, value in options.items() if key not in loading_api.FILE_ARGUMENTS}
    return remember(load(cls, checkpoint, *args, config=config, **options))


def load_with_head(
    folder: Path, load: Callable[..., Any], cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any
) -> Any:
    """Stand in for `from_pretrained` of TRL's models with a value head, which search the real weights for that head."""
    name, exists, search = pretrained_model_name_or_path, os.path.exists, cls._get_checkpoint_from_hub

    def is_made_up() -> bool:  # which is known only once TRL has loaded the model
        return any(given == name != checkpoint for checkpoint, given in _names.items())

    def exists_unless_weights(path: Any) -> bool:
        return exists(path) and not (is_made_up() and path in [os.path.join(name, f) for f in files])  # noqa: PTH118

    def search_no_shards(*args: Any, **kwargs: Any) -> Any:
        return (None, [], True, True) if is_made_up() else search(*args, **kwargs)

    files = loading_api.weight_files(None)
    with (
        mock.patch.object(os.path, "exists", exists_unless_weights),
        mock.patch.object(cls, "_get_checkpoint_from_hub", search_no_shards),
    ):
        return load(cls, name, *args, **kwargs)


def build_model(folder: Path, initialize: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    """Stand in for `PreTrainedModel.__init__`, which runs before a model makes its layers."""
    config = args[0] if args else kwargs.get("config")
    if isinstance(config, transformers.PretrainedConfig):
        if config.name_or_path in _names:
            config.name_or_path = _names[config.name_or_path]
        elif not (is_running() or hollow.is_on) and not _is_part_of_another(model):
            _shrink_in_place(folder, type(model), config)
    initialize(model, *args, **kwargs)


def _shrink_in_place(folder: Path, model_class: Any, config: Any) -> None:
    """Shrink a model that is built without a checkpoint. It draws its own weights, as it would at full size."""
    full, blueprint = configs.at_full_size(config), Blueprint(model_class)
    if configs.is_settled(full):
        return
    name = configs.source_name(config)
    with plain_torch():
        can_build = (skeleton := blueprint.on_meta(config if name else full)) is not None
    if not name and full == config and (not can_build or count(skeleton) <= MOST_UNSHRUNK):
        vars(config)[configs.MARK] = ""
        return
    what = f"{model_class.__name__} built from {f'the config of {name}' if name else 'a config in the script'}"
    with refusing(f"the {what}"):
        architecture.copy_changes(copy.deepcopy(config), _small(full, name), config)

    def write(target: Path) -> str:
        if not can_build:  # its constructor needs arguments that are not known here
            return f"The {what} was shrunk."
        with refusing(f"the {what}"):
            return f"The {what} {blueprint.try_out(blueprint.build_with_weights(config), full)}."

    written_once(folder, repr([what, blueprint.key(full, config)]), write)


def _is_part_of_another(model: Any) -> bool:
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        owner = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if owner is not model and isinstance(owner, transformers.PreTrainedModel):
            return True
    return False


def _small(full: Any, name: str) -> Any:
    config = copy.deepcopy(full)
    if not configs.is_settled(config):
        configs.shrink_and_mark(config, name)
    vars(config).pop("transformers_weights", None)  # the name of a file that the tiny checkpoint lacks
    return config


def _seed(full: Any) -> int:
    """Models of different sizes get different weights, or a student would equal its teacher and learn nothing."""
    text = getattr(full, "text_config", None) or full
    sizes = [getattr(text, name, None) for name in ("hidden_size", "num_hidden_layers")]
    return sum(size for size in sizes if isinstance(size, int) and size > 0)


def _behind_adapter(name: str, kwargs: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """If `name` is an adapter, return its base model's name, with arguments that load the adapter onto that."""
    options, hub = dict(kwargs), configs.hub_arguments(kwargs)
    adapter = options.get("adapter_kwargs") or {}
    if "_adapter_model_path" in adapter or not transformers.utils.is_peft_available():
        return name, options
    if not (file := configs.fetch(name, "adapter_config.json", {**hub, **configs.hub_arguments(adapter)})):
        return name, options
    options["adapter_kwargs"] = {**hub, **adapter, "_adapter_model_path": name}
    if (Path(name) / "config.json").exists() and loading_api.prefers_own_model_to_adapter_base():
        return name, options
    return json.loads(file.read_text())["base_model_name_or_path"], options


def _take_config(cls: Any, name: str, options: dict[str, Any]) -> Any:
    """Return the model's config. The `options` that set its fields are removed, as the Auto classes remove them."""
    config = options.pop("config", None)
    if isinstance(config, transformers.PretrainedConfig):
        return config
    held = {key: options.pop(key) for key in loading_api.LOADER_ARGUMENTS if key in options}
    hub = configs.hub_arguments(options)
    config, unused = cls.config_class.from_pretrained(config or name, return_unused_kwargs=True, **options)
    options.clear()
    options.update({**unused, **hub, **held})
    return config


def _has_fitting_weights(name: str, config: Any, hub: dict[str, Any], variant: str | None) -> bool:
    """Say whether `name` is a model that the script has saved, or a tiny one whose weights are at hand."""
    file = configs.fetch(name, "config.json", hub)
    published = json.loads(file.read_text()) if file else {}
    if configs.MARK in published:
        return True
    if not architecture.is_tiny(configs.at_full_size(config)) or fields.are_large(published):
        return False
    at_hand = {**hub, "local_files_only": True}
    return any(configs.fetch(name, weights, at_hand) for weights in loading_api.weight_files(variant))
