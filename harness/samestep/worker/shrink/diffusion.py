"""Shrinking the models of diffusers. Their latents, patches and heads keep their sizes, and so fit each other."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import itertools
import json
import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from samestep.records import changes
from samestep.virtual.core import hollow
from samestep.worker.compat import loading_api
from samestep.worker.refusals import Unsupported
from samestep.worker.shrink.stored import MOST_UNSHRUNK, count, plain_torch, refusing, save, written_once
from samestep.worker.shrink.weights import weight

_HEADS = re.compile(r"(num|n)_(attention_|cross_attention_)?heads")
_SHARED_HEADS = re.compile(r"(num|n)_(kv|key_value)_heads")
_DEPTH = re.compile(r"(num|n)_(\w+_)?(layers|blocks)|depth")
_PER_BLOCK = re.compile(r"\w*layers_per_block")
_CHANNELS = re.compile(r"\w*block_out_channels")
_FEED_FORWARD = re.compile(r"ffn?_dim|intermediate_size")
#: The widths of what a text encoder gives.
_FROM_TEXT = re.compile(
    r"(cross|joint)_attention_dim|caption_channels|cap_feat_dim|(in_)?text_(embed_|hidden_)?dim2?|encoder_hid_dim"
    r"|pooled_projection_dim|projection_class_embeddings_input_dim"
)
_ENCODERS = ("text_encoder", "text_encoder_2", "text_encoder_3")
_state = threading.local()


def build_model(folder: Path, initialize: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    """Stand in for the constructor of a model, whether its sizes come from a config or from the script."""
    if getattr(_state, "is_building", False) or not isinstance(model, torch.nn.Module):
        return initialize(model, *args, **kwargs)  # a part of another model, or a scheduler
    bound = inspect.signature(initialize).bind_partial(model, *args)
    kwargs = dict(list(bound.arguments.items())[1:]) | kwargs
    with mock.patch.object(_state, "is_building", True, create=True):
        if not hollow.is_on and (full := _size(type(model), kwargs)) > MOST_UNSHRUNK:
            with refusing(f"the {type(model).__name__}"):
                defaults = {name: each.default for name, each in inspect.signature(initialize).parameters.items()}
                kwargs |= shrunk_fields(defaults | kwargs, _text_widths())
                small = _size(type(model), kwargs)
                if not 0 < small <= 3 * MOST_UNSHRUNK:
                    raise MemoryError(f"it would still have {small:,} parameters" if small else "its sizes do not fit")
            _state.note = f"The {type(model).__name__} was shrunk from {full:,} to {small:,} parameters"
            if not getattr(_state, "is_loading", False):
                changes.note(f"{_state.note}.")
        return initialize(model, **kwargs)


def load_model(
    folder: Path, load: Callable[..., Any], cls: Any, pretrained_model_name_or_path: Any, **kwargs: Any
) -> Any:
    """Stand in for `ModelMixin.from_pretrained`: the real loader runs, on a tiny checkpoint."""
    name, hub = str(pretrained_model_name_or_path), _given(kwargs, loading_api.HUB_ARGUMENTS)
    config = dict(cls.load_config(name, **hub))
    arguments = {key: value for key, value in config.items() if key in inspect.signature(cls.__init__).parameters}
    with mock.patch.object(_state, "is_building", True, create=True):
        is_small = _size(cls, arguments) <= MOST_UNSHRUNK
    if is_small:
        with contextlib.suppress(OSError):  # its weights are not at hand
            return load(cls, name, **kwargs | {"local_files_only": True})
    _read_text_encoders(name if hub.get("subfolder") else str(Path(name).parent), hub)
    stored = config.pop("quantization_config", None) or {}
    options = {key: value for key, value in kwargs.items() if key not in loading_api.FILE_ARGUMENTS}
    if stored.get("load_in_4bit") or stored.get("load_in_8bit"):
        options["quantization_config"] = sys.modules["diffusers"].BitsAndBytesConfig.from_dict(stored)
    elif stored and hollow.is_on:
        raise Unsupported(f"the memory of {name} cannot be measured, since it is stored quantized")
    elif stored:
        changes.note(f"The model {name} is stored quantized, and was loaded without quantization.")

    def write(target: Path) -> str:
        with mock.patch.multiple(
            _state, create=True, is_loading=True, note=f"The {cls.__name__} has no weights at hand"
        ):
            model = cls.from_config(config)
            tensors = {key: value.contiguous().clone() for key, value in model.state_dict().items()}
            tensors |= {key: weight(key, tuple(value.shape), 0) for key, value in model.named_parameters()}
            save(tensors, target / "diffusion_pytorch_model.safetensors")
            model.save_config(target)
            return f"{_state.note}, and its weights were made up."

    checkpoint = written_once(folder, json.dumps([cls.__name__, config, _text_widths()], default=str), write)
    loaded = load(cls, str(checkpoint), **options)
    (loaded[0] if isinstance(loaded, tuple) else loaded).register_to_config(_name_or_path=name)
    return loaded


def load_pipeline(folder: Path, load: Callable[..., Any], cls: Any, *args: Any, **kwargs: Any) -> Any:
    """A pipeline looks for the weights of a variant before it loads its parts, and none are downloaded."""
    name = args[0] if args else kwargs.get("pretrained_model_name_or_path")
    has_weights = Path(str(name)).is_dir() and any(Path(str(name)).glob("*/*.safetensors"))
    dropped = () if has_weights else ("variant", "use_safetensors")
    return load(cls, *args, **{key: value for key, value in kwargs.items() if key not in dropped})


def shrunk_fields(fields: dict[str, Any], text_widths: list[tuple[int, int]]) -> dict[str, Any]:
    """Return the fields that change. `text_widths` has each width of the text encoders, before and after."""
    fields = {name: value for name, value in fields.items() if _is_size(value)}
    is_convolutional = any(map(_CHANNELS.fullmatch, fields))
    heads = next((value for name, value in fields.items() if _HEADS.fullmatch(name) and type(value) is int), 1)
    width = fields.get("hidden_size") or fields.get("dim") or heads * (fields.get("attention_head_dim") or 0)
    small_width = 0 if is_convolutional else width // heads * min(heads, 2)
    changed: dict[str, Any] = {}
    for name, value in fields.items():
        from_text = _FROM_TEXT.fullmatch(name) and type(value) is int
        if _DEPTH.fullmatch(name) or _HEADS.fullmatch(name):
            changed[name] = _capped(value, 2)
        elif _PER_BLOCK.fullmatch(name) or _SHARED_HEADS.fullmatch(name):
            changed[name] = _capped(value, 2 if value == heads else 1)
        elif _CHANNELS.fullmatch(name):
            changed[name] = [min(size, 32 if index else 16) for index, size in enumerate(value)]
        elif is_convolutional and name.endswith("norm_num_groups"):
            changed[name] = _capped(value, 4)
        elif is_convolutional and name == "attention_head_dim":  # where there is text, it counts the heads
            changed[name] = _capped(value, 2 if "cross_attention_dim" in fields else 16)
        elif name.endswith("_layers") and type(value) is not int:  # the indices of some layers
            changed[name] = [index for index in value if index < 2]
        elif name == "cross_attention_head_dim" and small_width:
            changed[name] = small_width // 2
        elif (
            value == width
            and small_width
            and (not from_text or (name != "caption_channels" and "caption_channels" in fields))
        ):
            changed[name] = small_width
        elif from_text:
            changed[name] = _from_text(value, text_widths, fields.get("addition_time_embed_dim", 0))
        elif _FEED_FORWARD.fullmatch(name) and small_width:
            changed[name] = _capped(value, 2 * small_width)
    return changed


def _from_text(size: int, widths: list[tuple[int, int]], per_number: int) -> int:
    """It is the width of one encoder, or of several side by side. SDXL adds five or six embedded numbers."""
    for parts, extra in itertools.product((1, 2, 3), (0, 6 * per_number, 5 * per_number)):
        for chosen in itertools.combinations_with_replacement(widths, parts):
            if sum(full for full, _ in chosen) + extra == size:
                return sum(small for _, small in chosen) + extra
    return size


def _text_widths() -> list[tuple[int, int]]:
    configs = sys.modules.get("samestep.worker.shrink.configs")
    return sorted({*configs.all_sizes("hidden_size"), *configs.all_sizes("projection_dim")}) if configs else []


def _read_text_encoders(pipeline: str, hub: dict[str, Any]) -> None:
    """Their configs are shrunk as they are read, and a script may load them only after the model that they feed."""
    for subfolder in _ENCODERS:
        try:
            configs = importlib.import_module("samestep.worker.shrink.configs")
        except ImportError:  # without transformers, the text is encoded already
            return
        if not configs.fetch(pipeline, "config.json", options := hub | {"subfolder": subfolder}):
            return
        configs.transformers.AutoConfig.from_pretrained(pipeline, **options)


def _size(model_class: Any, arguments: dict[str, Any]) -> int:
    """The number of parameters, or 0 if the model cannot be built from shapes alone."""
    with plain_torch(), contextlib.suppress(Exception), torch.device("meta"):
        return count(model_class(**arguments))
    return 0


def _is_size(value: Any) -> bool:
    return type(value) is int or (isinstance(value, list | tuple) and all(map(_is_size, value)))


def _capped(value: Any, most: int) -> Any:
    return min(value, most) if type(value) is int else [_capped(item, most) for item in value]


def _given(kwargs: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: kwargs[name] for name in names if kwargs.get(name) is not None}
