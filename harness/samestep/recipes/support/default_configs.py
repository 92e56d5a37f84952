"""The config of an architecture that is given by name. Its class's defaults often lack what published configs have."""

from __future__ import annotations

import importlib
import inspect
import re
from typing import Any

import transformers

from samestep.records import changes
from samestep.worker.compat import transformers_api


def default_config(model_type: str) -> Any:
    return _with_fields_for_images(_with_rotary_sections(transformers.AutoConfig.for_model(model_type)))


def complete(config: Any) -> None:
    """Give usual values to the fields that the defaults leave empty. They go by their names, and not by the model's."""
    text = getattr(config, "text_config", config)
    heads = getattr(text, "num_attention_heads", None) or 1
    usual = {
        "head_dim": getattr(text, "hidden_size", 0) // heads,
        "num_key_value_heads": heads,
        "n_routed_experts": 8,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
        "layer_types": ["full_attention"] * getattr(text, "num_hidden_layers", 0),
        "default_language": next(iter(getattr(text, "languages", ())), None),
        "is_decoder": True,
    }
    empty = [name for name, value in usual.items() if value and not getattr(text, name, True)]
    for name in empty:
        setattr(text, name, usual[name])
    if empty:
        changes.note(f"The default config builds no working model, so it was given {', '.join(empty)}.")


def _with_rotary_sections(config: Any) -> Any:
    """A default config may leave out how a head's rotated channels divide among time, height and width.

    The model then fails, or takes sections from its own code, which no shrinking would reach.
    """
    text = getattr(config, "text_config", config)
    name = "rope_parameters" if isinstance(getattr(text, "rope_parameters", None), dict) else "rope_scaling"
    rope = getattr(text, name, None) or {"type": "default", "rope_type": "default"}
    if (
        "mrope_section" in inspect.getsource(inspect.getmodule(type(text)) or type(text))
        and "mrope_section" not in rope
    ):
        head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        pairs = int(head_size * rope.get("partial_rotary_factor", getattr(text, "partial_rotary_factor", 1))) // 2
        setattr(text, name, {**rope, "mrope_section": [pairs - 2 * (3 * pairs // 8), *[3 * pairs // 8] * 2]})
    return config


def _with_fields_for_images(config: Any) -> Any:
    """A default config may lack fields that its model reads: the tokens that mark an image, or the vocabulary."""
    if transformers_api.takes_images(config):
        modeling = importlib.import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
        read = set(re.findall(r"self\.config\.(\w+)", inspect.getsource(modeling)))
        for number, name in enumerate(sorted(name for name in read if not hasattr(config, name))):
            if re.fullmatch(r"(vision|image|video)\w*_token_id", name):
                setattr(config, name, -1 - number)  # any that no other token has
            elif name == "vocab_size" and hasattr(config, "text_config"):
                config.vocab_size = config.text_config.vocab_size
    return config
