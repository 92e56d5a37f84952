"""Tiny models whose weights follow from their names and the seed, and so are the same in every stack."""

from __future__ import annotations

import copy
import difflib
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

from samestep.recipes.support import data, default_configs
from samestep.records import changes
from samestep.records.script import Training
from samestep.records.tokens import BOS, EOS, PAD
from samestep.virtual.core import hollow
from samestep.worker.compat import loading_api, transformers_api
from samestep.worker.refusals import CannotShrink, Misconfigured
from samestep.worker.shrink import architecture, trial
from samestep.worker.shrink.stored import (
    one_line,
    plain_torch,
)
from samestep.worker.shrink.weights import weight

#: Whether each built-in architecture ties its head to its embeddings.
BUILT_IN = {"llama": False, "qwen2": False, "gpt2": True, "gemma": True}
_MAX_PARAMETERS = 40_000_000
_RANDOM_SHARE = re.compile(r".*dropout.*|.*drop|drop_path.*|.*jitter_noise")
_VOCABULARY_SIZE = re.compile(r"(decoder|unpadded)_vocab_size|vocab_size_per_layer_input")
_TOKEN_ID = re.compile(r".*token_(id|index)")
#: The side of a made-up image, in patches.
_PATCHES = 4


def tiny_config(job: Training, *, completed: bool = False) -> Any:
    """The case's config, shrunk. A default config is `completed` only where it builds no working model as it is."""
    config = _full_config(job.model)
    has_images = transformers_api.takes_images(config)
    if not has_images and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        config = getattr(config, "text_config", None) or config
    try:
        if completed:
            default_configs.complete(config)
        architecture.shrink(config, job.layers, job.width)
        values = config.to_dict()
        for name in ("quantization_config", "architectures", "auto_map"):
            values.pop(name, None)
        vocabulary = len(data.VOCABULARY) + data.SPARE_TOKENS * has_images
        _fit(values, config, job, max(vocabulary, job.least_vocabulary), {})
        if job.model in BUILT_IN:  # they share keys and values among heads, and GPT-2's layers are as wide as others'
            sizes = {"num_key_value_heads": 2, "n_inner": 2 * job.width}
            values |= {name: size for name, size in sizes.items() if name in values}
        text = values.get("text_config") or values
        if job.is_ring_in_fp32 and text.get("num_key_value_heads"):
            changes.note("Each attention head has its own keys and values, which context parallelism needs in fp32.")
            text["num_key_value_heads"] = text["num_attention_heads"]
        return type(config).from_dict(values)
    except Exception as error:
        raise CannotShrink(job.model, one_line(error)) from error


def _full_config(model: str) -> Any:
    if model in BUILT_IN:
        return transformers.AutoConfig.for_model(model, tie_word_embeddings=BUILT_IN[model])
    if "/" not in model and model not in transformers.CONFIG_MAPPING:
        nearest = difflib.get_close_matches(model, list(transformers.CONFIG_MAPPING.keys()), n=1)
        hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
        raise Misconfigured(f"model: this stack's transformers knows no model_type {model!r}{hint}")
    if "/" not in model:
        try:
            return default_configs.default_config(model)
        except Exception as error:  # some classes have no valid defaults
            raise CannotShrink(model, one_line(error)) from error
    try:
        return transformers.AutoConfig.from_pretrained(model, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        raise Misconfigured(f"model: cannot read the config of {model}: {str(error).splitlines()[0]}") from None


def _fit(values: dict[str, Any], config: Any, job: Training, vocabulary: int, spare_ids: dict[int, int]) -> None:
    """Fit a config's fields, and those of the configs in it, to the made-up tokenizer and images."""
    is_text = "vocab_size" in values
    sizes = dict.fromkeys(("vocab_size", *filter(_VOCABULARY_SIZE.fullmatch, values)), vocabulary)
    sizes["mm_tokens_per_image"] = 4
    if (is_text and "rope_scaling" not in values and "rope_parameters" not in values) or job.model in BUILT_IN:
        sizes["max_position_embeddings"] = 256
    if isinstance(patch := values.get("patch_size"), int):
        sizes["image_size"] = _PATCHES * patch
    for name, size in sizes.items():
        if values.get(field := config.attribute_map.get(name, name)) is not None:
            values[field] = [size] * len(values[field]) if isinstance(values[field], list) else size
    for name, value in values.items():
        if _RANDOM_SHARE.fullmatch(name) and isinstance(value, float):
            values[name] = 0.0
        elif _TOKEN_ID.fullmatch(name) and isinstance(value, int) and not name.startswith(("pad", "bos", "eos")):
            values[name] = spare_ids.setdefault(value, vocabulary - 1 - len(spare_ids))
    values.pop("dtype", None)
    values.pop("torch_dtype", None)
    if job.tie_embeddings is not None:
        values["tie_word_embeddings"] = job.tie_embeddings
    if is_text or "pad_token_id" in values:
        values.update(pad_token_id=PAD, bos_token_id=BOS, eos_token_id=EOS)
    for name, nested in architecture.nested_configs(config).items():
        if isinstance(values.get(name), dict):
            _fit(values[name], nested, job, vocabulary, spare_ids)


def skeleton(config: Any, model_class: Any) -> Any:
    """The model without its weights."""
    with torch.device("meta"):
        return model_class.from_config(copy.deepcopy(config))


def tried_model(name: str, config: Any, model_class: Any, seed: int) -> Any:
    """Build the model in plain torch and train it once, so that a fault of the shrinking is blamed on no library."""
    try:
        with plain_torch():
            if hollow.is_on:  # the case's own run has tried it
                return skeleton(config, model_class)
            if (size := skeleton(config, model_class).num_parameters()) > _MAX_PARAMETERS:
                raise MemoryError(f"it would still have {size:,} parameters")
            model = model_class.from_config(trial.plain_config(config))
            for key, parameter in model.named_parameters():
                parameter.data.copy_(weight(key, tuple(parameter.shape), seed))
            trial.try_model(model, None)
            trial.try_loss(model)
    except Exception as error:
        raise CannotShrink(name, one_line(error)) from error
    return model


def write_model(folder: Path, config: Any, model: Any, seed: int) -> None:
    """Write the checkpoint of a skeleton, or of a model that has been tried."""
    folder.mkdir(parents=True)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    tensors = {name: weight(name, tuple(value.shape), seed) for name, value in model.named_parameters()}
    stored = model.state_dict()
    tensors |= {name: value.clone() for name, value in model.named_buffers() if name in stored and not value.is_meta}
    tensors = {
        name: value.contiguous().clone() for name, value in loading_api.in_checkpoint_format(model, tensors).items()
    }
    safetensors.torch.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
