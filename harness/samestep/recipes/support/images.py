"""Made-up images in the form that a vision-language model takes, which is found by trying the usual ones."""

from __future__ import annotations

import inspect
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from samestep.recipes.support import data
from samestep.records.tokens import EOS, PAD
from samestep.worker.compat import transformers_api
from samestep.worker.refusals import CannotShrink, Misconfigured
from samestep.worker.shrink.stored import (
    one_line,
    plain_torch,
)

#: The side of an image that is cut into a list of patches, in patches.
_GRID = 4
#: The words before an image. They tell rows apart.
_OPENING = 3


@dataclass(frozen=True)
class ImageForm:
    """How one image reaches a model: its tokens, the shape of its pixels, and the inputs that describe it."""

    image_token: int
    tokens: list[int]
    shape: tuple[int, ...]
    descriptions: dict[str, Any]
    #: The inputs that say of each token whether it stands for an image.
    type_inputs: tuple[str, ...]

    def into(self, row: dict[str, Any]) -> dict[str, Any]:
        return {"input_ids": [*row["input_ids"][:_OPENING], *self.tokens, *row["input_ids"][_OPENING:], EOS]}

    def collate(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        """Pad the rows. A row's pixels follow from its words, so they are the same on whichever rank it is."""
        tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], True, PAD)
        is_word = (tokens != PAD) & (tokens < len(data.VOCABULARY))
        batch = {
            "input_ids": tokens,
            "attention_mask": (tokens != PAD).long(),
            "labels": tokens.masked_fill(~is_word, -100),
            **dict.fromkeys(self.type_inputs, (tokens == self.image_token).long()),
        }
        seeds = [zlib.crc32(bytes(row["input_ids"])) for row in rows if self.image_token in row["input_ids"]]
        if seeds:
            images = [torch.randn(self.shape, generator=torch.Generator().manual_seed(seed)) for seed in seeds]
            batch["pixel_values"] = torch.cat(images)
            batch |= {name: torch.tensor([value] * len(seeds)) for name, value in self.descriptions.items()}
        return batch


def find_form(model: Any) -> ImageForm:
    """The first form in which this plain model trains on an image."""
    if not transformers_api.takes_images(model.config):
        raise Misconfigured(f"data: {model.config.model_type} takes no images; set `model` to one such as qwen2_5_vl")
    reason = "its config names no image token"
    with plain_torch():
        for shape, descriptions in _pixel_forms(model):
            try:
                return _tried(model, shape, descriptions)
            except Exception as error:
                reason = one_line(error)
    raise CannotShrink(model.config.model_type, f"with an image, {reason}")


def _pixel_forms(model: Any) -> Iterator[tuple[tuple[int, ...], dict[str, Any]]]:
    vision, accepted = model.config.vision_config, inspect.signature(model.forward).parameters
    if "image_grid_thw" in accepted:
        patch = 3 * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
        yield (_GRID**2, patch), {"image_grid_thw": [1, _GRID, _GRID]}
        return
    size = getattr(vision, "image_size", 64)
    sides = list(size) if isinstance(size, list | tuple) else [size, size]
    for described in ({}, *([{"image_sizes": sides}] if "image_sizes" in accepted else [])):
        yield (1, 3, *sides), described
        yield (1, 1, 3, *sides), described


def _tried(model: Any, shape: tuple[int, ...], descriptions: dict[str, Any]) -> ImageForm:
    config, accepted = model.config, inspect.signature(model.forward).parameters
    offered = {
        "pixel_values": torch.zeros(shape),
        **{name: torch.tensor([value]) for name, value in descriptions.items()},
        **{name: getattr(config, name, None) for name in ("vision_feature_layer", "vision_feature_select_strategy")},
    }
    encode = getattr(model, "get_image_features", None) or model.model.get_image_features
    takes = inspect.signature(encode).parameters.keys() | descriptions.keys()
    features = encode(**{name: value for name, value in offered.items() if name in takes and value is not None})
    features = getattr(features, "pooler_output", features)
    while isinstance(features, list | tuple):
        features = features[0]
    token = getattr(config, "image_token_id", None) or config.image_token_index
    start, end = (
        [
            getattr(config, name)
            for name in (f"vision_{side}_token_id", f"image_{side}_token_id")
            if hasattr(config, name)
        ]
        for side in ("start", "end")
    )
    tokens = [*start[:1], *[token] * (features.numel() // features.shape[-1]), *end[:1]]
    type_inputs = tuple(name for name in ("token_type_ids", "mm_token_type_ids") if name in accepted)
    form = ImageForm(token, tokens, shape, descriptions, type_inputs)
    model.train()(**form.collate([form.into(row) for row in data.make_rows("tokens", 2, 0)])).loss.backward()
    return form
