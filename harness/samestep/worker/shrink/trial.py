"""Trying a shrunk model in plain torch, so that a fault of the shrinking is never blamed on a library."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import transformers

from samestep.worker.shrink import architecture

_TOKENS = 8


def plain_config(config: Any) -> Any:
    """Return a copy of `config` for a model that needs no GPU, quantizer or special kernel."""
    config = copy.deepcopy(config)
    for each in architecture.all_configs(config):
        vars(each).pop("quantization_config", None)
        each._attn_implementation = "eager"
        if getattr(each, "use_cache", False):
            each.use_cache = False  # training needs none, and one without an attention layer cannot size a mask
    return config


@contextlib.contextmanager
def without_drawing() -> Iterator[None]:
    """Skip the drawing of random start weights, which takes most of the time of a build, even on the meta device."""
    initialize = transformers.PreTrainedModel._initialize_weights

    def initialize_buffers(model: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        if any(not buffer.is_meta for buffer in module.buffers(recurse=False)):
            initialize(model, module, *args, **kwargs)

    with (
        mock.patch.object(torch.nn.Linear, "reset_parameters", lambda layer: None),
        mock.patch.object(torch.nn.Embedding, "reset_parameters", lambda layer: None),
        mock.patch.object(transformers.PreTrainedModel, "_initialize_weights", initialize_buffers),
    ):
        yield


def without_weights(build: Callable[[], Any]) -> Any:
    """Build a model whose parameters take no memory. Its buffers keep their values."""

    def emptied(module: Any, name: str, parameter: Any) -> Any:
        return None if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with torch.nn.modules.module.register_module_parameter_registration_hook(emptied):
        return build()


def try_model(model: Any, full_size: Any) -> None:
    """Take a forward and a backward pass, and raise whatever goes wrong.

    `full_size` is the same model before shrinking, on the meta device, or None. It shows when the inputs are at fault.
    """
    inputs = _inputs(model)
    error = _failure(_train, model, inputs) if inputs else None
    # A head may need more than tokens, such as several choices, and a multimodal model may insist on an image.
    part = None if model.can_generate() else model.base_model
    if "NoneType" in str(error):
        part = getattr(model, "language_model", part)
    if error and part is not None and not _failure(_train, part, _inputs(part)):
        return
    if error:
        with torch.device("meta"):
            original = _failure(_predict, full_size, _inputs(model)) if full_size is not None else None
        if original is None or (model.main_input_name in inputs.keys() & {"input_ids"} and _differ(error, original)):
            raise error


def try_loss(model: Any) -> None:
    """Raise whatever a causal model raises when it is given labels. A multimodal one may insist on an image."""
    if (inputs := _inputs(model)).keys() <= {"input_ids", "attention_mask"} and inputs:
        error = _failure(_predict, model, {**inputs, "labels": inputs["input_ids"]})
        if error and not _failure(_predict, model, inputs):
            raise error


def try_images(small: Any, full_size: Any) -> None:
    """Pass an image through a multimodal model's encoder, if the full-size model takes it. Both are on meta."""

    def encode(model: Any, inputs: dict[str, Any]) -> None:
        vision = model.config.vision_config
        offered = {
            "pixel_values": torch.empty(1, 3, vision.image_size, vision.image_size, device="meta"),
            "vision_feature_layer": getattr(model.config, "vision_feature_layer", None),
            "vision_feature_select_strategy": getattr(model.config, "vision_feature_select_strategy", "default"),
        }
        accepted = inspect.signature(model.get_image_features).parameters
        model.get_image_features(**{name: value for name, value in offered.items() if name in accepted})

    if (error := _failure(encode, small, {})) and not _failure(encode, full_size, {}):
        raise error


def _differ(error: Exception, other: Exception) -> bool:
    return (type(error), str(error)) != (type(other), str(other))


def _failure(run: Callable[[Any, dict[str, Any]], Any], model: Any, inputs: dict[str, Any]) -> Exception | None:
    try:
        run(model, inputs)
    except Exception as error:
        return error
    return None


def _predict(model: Any, inputs: dict[str, Any]) -> Any:
    output = model.train()(**inputs)
    outputs = output.values() if isinstance(output, dict) else output if isinstance(output, tuple | list) else [output]
    return next(each for each in outputs if torch.is_tensor(each) and each.requires_grad)


def _train(model: Any, inputs: dict[str, Any]) -> None:
    output = _predict(model, inputs)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(output.sin().sum(), trained, allow_unused=True)
    if not all(each.sum().isfinite() for each in gradients if each is not None):
        raise FloatingPointError("its gradients are not finite")


def _inputs(model: Any) -> dict[str, Any]:
    """Make up one row for the model. There is none for a kind of input that is not known here."""
    config, main = model.config, getattr(model, "main_input_name", None)
    accepted = inspect.signature(model.forward).parameters
    tokens = torch.arange(3, 3 + _TOKENS).reshape(1, -1)
    inputs = {}
    if main == "input_ids" or ("input_ids" in accepted and main == "pixel_values"):
        inputs["input_ids"] = tokens
        if "attention_mask" in accepted:
            inputs["attention_mask"] = torch.ones_like(tokens)
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    if main == "pixel_values" or ("pixel_values" in accepted and "return_loss" in accepted):  # or it compares both
        size = getattr(vision, "image_size", 64)
        sides = size if isinstance(size, list | tuple) else (size, size)
        inputs["pixel_values"] = torch.randn(2, getattr(vision, "num_channels", 3), *sides)
    elif main == "input_values":
        inputs[main] = torch.randn(1, 8000)
    elif main == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        inputs[main] = torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions)
    if inputs and "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = tokens.expand(len(next(iter(inputs.values()))), -1)
    return inputs
