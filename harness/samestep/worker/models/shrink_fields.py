"""The rules that make a config's fields small. They go by the names and values of fields, never by a model's name."""

from __future__ import annotations

import re
from typing import Any

from samestep.worker.models.shrink_layers import depth_fields, is_count, with_few_layers

WIDTH = 64
_HEADS, _HEAD_SIZE = 4, 16
_MODEL_WIDTH = re.compile(r"(.*_)?(hidden_(size|dim)|d_model|n_embd|emb(ed|edding)?_(dim|size)|width)|dim")
_HEAD_COUNT = re.compile(r"(.*_)?(heads|n_head)")
_SHARED_HEAD_COUNT = re.compile(r".*(key_value|kv)_(n_)?heads?|.*heads?_kv|.*query_groups?(_num)?")
_HEAD_WIDTH = re.compile(r"(.*_)?(head_(dim|size)|d_head|d_kv|kv_channels|dim_head)")
#: The most that a field may be. The first pattern that matches its name applies.
_LIMITS = [
    (re.compile(pattern), limit)
    for pattern, limit in (
        (r".*(vocab|token|position|image_size|patch_size|_id|_index).*", None),
        (r".*(rope_head_dim|rotary_dim)", _HEAD_SIZE // 2),
        (_HEAD_WIDTH.pattern, _HEAD_SIZE),
        (_SHARED_HEAD_COUNT.pattern, _HEADS // 2),
        (_HEAD_COUNT.pattern, _HEADS),
        (r".*(moe|expert).*(intermediate|ffn|hidden).*(size|dim)", WIDTH),
        (r".*(intermediate_(size|dim)|ffn?_(hidden_)?(dim|size)|mlp_dim).*|d_ff|dff|[nd]_inner", 2 * WIDTH),
        (r".*(lora_rank|state_size|d_state|(step|dt)_rank|per_layer_input)", 16),
        (r".*(per_tok(en)?|top_?k|moe_k)", 2),
        (r"(.*_)?(n|num)_(\w+_)?experts", 8),
        (_MODEL_WIDTH.pattern + r"|.*(proj|projection|projector|output|out)_dim", WIDTH),
    )
]


def are_tiny(values: dict[str, Any]) -> bool:
    """Say whether a config, with those nested in it, is as narrow as a shrunk one and not much deeper."""
    widths = [value for name, value in values.items() if is_count(value) and _limit(name) == WIDTH]
    return (
        all(value <= WIDTH for name, value in values.items() if is_count(value) and _is_main_width(name))
        and bool(widths or any(_is_config(name, value) for name, value in values.items()))
        and all(values[name] <= 8 for name in depth_fields(values))
        and all(are_tiny(value) for name, value in values.items() if _is_config(name, value))
    )


def _is_main_width(name: str) -> bool:
    return bool(_MODEL_WIDTH.fullmatch(name)) and _limit(name) == WIDTH


def _is_config(name: str, value: Any) -> bool:
    return isinstance(value, dict) and name != "quantization_config" and ("model_type" in value or "config" in name)


def _limit(name: str) -> int | None:
    return next((limit for pattern, limit in _LIMITS if pattern.fullmatch(name)), None)


def shrunk_fields(values: dict[str, Any], aliases: dict[str, str], layers: int | None = None) -> dict[str, Any]:
    """Return small values for one config's fields. `aliases` maps the usual names of fields to this config's own."""

    def field(name: str) -> str:
        return aliases[name] if aliases.get(name) in values else name

    usual = {own: name for name, own in aliases.items()}
    new = {**values, **with_few_layers(values, field("num_hidden_layers"), layers)}
    for name, value in new.items():
        limit = _limit(name) or _limit(usual.get(name, ""))
        if limit and is_count(value):
            new[name] = min(value, limit)
        elif limit and isinstance(value, list | tuple) and value and all(map(is_count, value)):
            new[name] = [min(each, limit) for each in value]
    width, heads = field("hidden_size"), field("num_attention_heads")
    _keep_heads(values, new, width, heads)
    _keep_experts(values, new)
    _keep_rotation(values, new, width, heads)
    return new


def _keep_heads(old: dict[str, Any], new: dict[str, Any], width: str, heads: str) -> None:
    for name, value in old.items():
        if is_count(value) and _SHARED_HEAD_COUNT.fullmatch(name) and value == old.get(heads):
            new[name] = new[heads]


def _keep_experts(old: dict[str, Any], new: dict[str, Any]) -> None:
    if is_count(old.get("n_group")):
        new["n_group"] = min(old["n_group"], 2)
        if is_count(old.get("topk_group")):
            new["topk_group"] = new["n_group"] if old["topk_group"] == old["n_group"] else 1


def _keep_rotation(old: dict[str, Any], new: dict[str, Any], width: str, heads: str) -> None:
    """Lists in the settings of rotary embeddings have an entry, or a share, for each pair of rotated channels."""

    def head_size(values: dict[str, Any]) -> float:
        for name in ("qk_rope_head_dim", "head_dim"):
            if is_count(values.get(name)):
                return int(values[name])
        return int(values[width] // values[heads]) if is_count(values.get(width)) and is_count(values.get(heads)) else 1

    def fitted(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: fitted(key, each) for key, each in value.items()}
        if isinstance(value, list | tuple) and name.endswith("_factor"):
            return value[: round(len(value) * ratio)]
        if isinstance(value, list | tuple) and name.endswith("_section"):
            rest = [max(1, int(each * ratio)) for each in value[1:]]
            return [round(sum(value) * ratio) - sum(rest), *rest]
        return value

    if (ratio := head_size(new) / head_size(old)) < 1:
        new.update({name: fitted(name, value) for name, value in new.items() if "rope" in name})
