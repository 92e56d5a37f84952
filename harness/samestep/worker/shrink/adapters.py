"""Adapters that were saved for a full-size model load as tiny adapters, with the same settings."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import safetensors.torch
import torch
import transformers

from samestep.worker.shrink import configs
from samestep.worker.shrink.checkpoints import Blueprint
from samestep.worker.shrink.stored import (
    plain_torch,
    refusing,
    save,
    written_once,
)
from samestep.worker.shrink.weights import weight

#: The settings of prompt learning that PEFT copies from the base model when they are empty.
_COPIED_SIZES = ("token_dim", "num_layers", "num_attention_heads", "encoder_hidden_size")
_PLACES = ("subfolder", "revision")


def load_adapter(folder: Path, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stand in for `PeftModel.from_pretrained`, and for `load_adapter` of both PEFT and transformers."""
    call = inspect.signature(load).bind(*args, **kwargs)
    given = call.arguments
    source = "model_id" if "model_id" in given else "peft_model_id"
    model = given["model" if "model" in given else "self"]
    base = next((each for each in model.modules() if isinstance(each, transformers.PreTrainedModel)), None)
    if given.get(source) is None or base is None or not configs.is_settled(base.config):
        return load(*args, **kwargs)
    name = str(given[source])
    if Path(name).parent == folder and Path(name).name.startswith("tiny-"):  # one of these methods calls another
        return load(*args, **kwargs)
    hub = configs.hub_arguments({**given, **given.get("kwargs", {}), **(given.get("adapter_kwargs") or {})})
    setting = "config" if "config" in given else "peft_config"
    settings = copy.deepcopy(given.get(setting)) or _read_settings(name, hub)
    with refusing(f"the adapter {name}"), plain_torch():
        # The model itself may be quantized or sharded, so a plain twin shows what fits.
        twin = Blueprint(type(base)).build(base.config)
        fitting = {tuple(parameter.shape) for parameter in twin.parameters()}
        tensors = _adapt(twin, settings)
        fitting |= {tuple(value.shape) for value in tensors.values()}
        saved = _saved_shapes(Path(name, hub.get("subfolder", "")))
    if saved is not None and saved <= fitting:
        return load(*args, **kwargs)

    def write(target: Path) -> str:
        weights = {
            key: weight(key, tuple(value.shape), 0) if value.is_floating_point() else value.clone()
            for key, value in tensors.items()
        }
        save(weights, target / "adapter_model.safetensors")
        settings.save_pretrained(str(target))
        return f"The adapter {name} was shrunk to fit its model, and its weights were made up."

    key = repr([name, [hub.get(place) for place in _PLACES], Blueprint(type(base)).key(base.config)])
    given[source] = str(written_once(folder, key, write))
    given.pop(setting, None)
    given.pop("revision", None)
    for options in {"kwargs", "adapter_kwargs"} & given.keys():
        given[options] = {key: value for key, value in (given[options] or {}).items() if key not in _PLACES}
    return load(*call.args, **call.kwargs)


def _read_settings(name: str, hub: dict[str, Any]) -> Any:
    if not (file := configs.fetch(name, "adapter_config.json", hub)):
        raise configs.Unfetchable.of(name, FileNotFoundError("no adapter_config.json was found"))
    return peft.PeftConfig.from_pretrained(str(file.parent))


def _saved_shapes(adapter: Path) -> set[tuple[int, ...]] | None:
    """Return the shapes in a local adapter's file, if it has one. The values are not read."""
    if (file := adapter / "adapter_model.safetensors").is_file():
        with safetensors.safe_open(file, "pt") as saved:
            shapes = [saved.get_slice(key).get_shape() for key in saved.keys()]  # noqa: SIM118 - it is no dict
    elif (file := adapter / "adapter_model.bin").is_file():
        shapes = [value.shape for value in torch.load(file, map_location="meta", weights_only=True).values()]
    else:
        return None
    # An empty tensor is a fault of whatever saved it, which must stay in sight.
    return {tuple(shape) for shape in shapes if 0 not in shape}


def _adapt(model: Any, settings: Any) -> dict[str, Any]:
    """Fit an adapter's `settings` to the small `model`, and return the tensors that such an adapter saves."""
    if settings.is_prompt_learning:
        vars(settings).update({name: None for name in _COPIED_SIZES if hasattr(settings, name)})
    chosen = getattr(settings, "layers_to_transform", None)
    if chosen is not None and (depth := getattr(model.config.get_text_config(), "num_hidden_layers", 0)):
        settings.layers_to_transform = sorted(
            {min(n, depth - 1) for n in ([chosen] if type(chosen) is int else chosen)}
        )
    origin = settings.base_model_name_or_path
    adapted = peft.get_peft_model(model, settings)
    settings.base_model_name_or_path = origin
    return dict(peft.get_peft_model_state_dict(adapted, save_embedding_layers=False))
