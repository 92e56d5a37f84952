"""Tiny models whose weights follow from their names and the seed, and so are the same in every stack."""

from __future__ import annotations

import copy
import math
import zlib
from pathlib import Path
from typing import Any

import numpy
import safetensors.torch
import torch
import transformers

from samestep.worker.models import data, shrink
from samestep.worker.refusals import Misconfigured

#: Whether each built-in architecture ties its head to its embeddings.
_TIED = {"llama": False, "qwen2": False, "gpt2": True, "gemma": True}
#: The built-in architectures share their keys and values among heads, and GPT-2's layers are as wide as the others'.
_BUILT_IN_SIZES = {"num_key_value_heads": 2, "n_inner": 128}
_MAX_PARAMETERS = 5_000_000
#: Larger than the usual 0.02, so that every layer shapes the loss.
_WEIGHT_SPREAD = 0.05
#: A tensor with more entries than this, such as a real vocabulary's embeddings, picks them from this many values.
_MOST_DRAWS, _CHOICES = 2**20, 2**16


def tiny_config(model: str, layers: int, tied: bool | None) -> Any:
    if model in _TIED:
        config = transformers.AutoConfig.for_model(model, tie_word_embeddings=_TIED[model])
    else:
        try:
            config = transformers.AutoConfig.from_pretrained(model, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise Misconfigured(f"model: cannot read the config of {model}: {str(error).splitlines()[0]}") from None
    config = getattr(config, "text_config", None) or config  # of a multimodal model, the part that is trained here
    try:
        shrink.shrink(config, layers)
    except Exception as error:
        raise Misconfigured(f"model: cannot shrink {model}: {shrink.one_line(error)}") from None
    values = config.to_dict()
    sizes = {"vocab_size": len(data.VOCABULARY), "max_position_embeddings": 256}
    for name, size in {**sizes, **(_BUILT_IN_SIZES if model in _TIED else {})}.items():
        if (field := config.attribute_map.get(name, name)) in values:
            values[field] = size
    for name, value in values.items():
        if ("dropout" in name or name.endswith("drop")) and isinstance(value, float):
            values[name] = 0.0
        elif name.endswith("aux_loss_coef"):
            values[name] = 0.0  # a router's balance is taken over each micro-batch, so it differs between modes
    for name in ("quantization_config", "dtype", "torch_dtype", "architectures", "auto_map"):
        values.pop(name, None)
    if tied is not None:
        values["tie_word_embeddings"] = tied
    values.update(pad_token_id=data.PAD, bos_token_id=data.BOS, eos_token_id=data.EOS)
    return type(config).from_dict(values)


def skeleton(config: Any, model_class: Any) -> Any:
    """The model without its weights."""
    with torch.device("meta"):
        try:
            return model_class.from_config(copy.deepcopy(config))
        except ValueError as error:
            raise Misconfigured(f"model: {str(error).splitlines()[0]}") from None


def write_model(folder: Path, config: Any, model: Any, seed: int) -> None:
    shapes = {name: tuple(value.shape) for name, value in model.named_parameters()}
    if (size := sum(numpy.prod(shape) for shape in shapes.values())) > _MAX_PARAMETERS:
        raise Misconfigured(
            f"model: {config.model_type} still has {size:,} parameters when shrunk; make a smaller config"
        )
    folder.mkdir(parents=True)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    weights = {name: weight(name, shape, seed) for name, shape in shapes.items()}
    safetensors.torch.save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def weight(name: str, shape: tuple[int, ...], seed: int) -> Any:
    """Make the weight of this name, without touching any global random generator."""
    # RandomState's stream is frozen across numpy releases.
    draws = numpy.random.RandomState([seed, zlib.crc32(name.encode())])
    is_large = math.prod(shape) > _MOST_DRAWS
    noise = draws.standard_normal(_CHOICES if is_large else shape) * _WEIGHT_SPREAD
    is_norm_scale = len(shape) == 1 and not name.endswith("bias")
    # Exact in both 16-bit types, so that modes which cast the model start from the same weights.
    values = torch.from_numpy(numpy.asarray(noise + is_norm_scale)).bfloat16().half().float()
    return torch.from_numpy(values.numpy()[draws.randint(_CHOICES, size=shape, dtype="uint16")]) if is_large else values
