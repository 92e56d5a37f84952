"""The rules that make a config's fields small. They go by the names and values of fields, never by a model's name."""

from __future__ import annotations

import functools
import re
from typing import Any

from samestep.worker.shrink.layers import depth_fields, is_count, with_few_layers

WIDTH = 64
_HEADS = 4
_MOST_TINY_LAYERS = 8
_MAIN_WIDTH = re.compile(r"hidden_(sizes?|dim)|d_model|n_embe?d|emb(ed)?_dim|dim|width")
_MODEL_WIDTH = re.compile(r"(.*_)?(hidden_(sizes?|dim)|d_model|n_embe?d|emb(ed|edding)?_(dim|size)|width)|dim")
_HEAD_COUNT = re.compile(r"(.*_)?(heads|n_head)")
_SHARED_HEAD_COUNT = re.compile(r".*(key_value|kv)_(n_)?heads?|.*heads?_kv|.*query_groups?(_num)?")
_HEAD_WIDTH = re.compile(r"(.*_)?(head_?(dim|size)|d_head|d_kv|kv_channels|dim_head)")


@functools.cache
def _limits(width: int) -> list[tuple[re.Pattern[str], int | None]]:
    """The most that a field may be. The first pattern that matches its name applies."""
    head_size = width // _HEADS
    limits = (
        (r".*(vocab|position|(image|patch|conv\w*|kernel)_(size|width)|_ids?$|_index$).*", None),
        (r".*(rope_head_dim|rotary_dim)", head_size // 2),
        (_HEAD_WIDTH.pattern, head_size),
        (_SHARED_HEAD_COUNT.pattern + r"|index.*_heads|(.*_)?n_?groups", _HEADS // 2),
        (_HEAD_COUNT.pattern, _HEADS),
        (r".*(moe|expert).*(intermediate|ffn|hidden).*(size|dim)", width),
        (r".*(intermediate_(size|dim)|ffn?_(hidden_)?(dim|size)|mlp_dim).*|d_ff|dff|[nd]_inner", 2 * width),
        (r".*d_ssm|attention_hidden_size", 2 * width),
        (r"depths|.*feature_layers?", 2),
        (r".*(lora_rank|state_size|d_state|(step|dt)_rank|per_layer_input)", 16),
        (r".*(per_tok(en)?|(moe|router|expert)s?_top_?k|top_k_experts|moe_k)", 2),
        (r"(.*_)?(n|num)_(\w+_)?experts|.*expert_num", 8),
        (_MODEL_WIDTH.pattern + r"|.*(proj|projection|projector(_input)?|output|out|conv)_dims?", width),
    )
    return [(re.compile(pattern), limit) for pattern, limit in limits]


def are_tiny(values: dict[str, Any]) -> bool:
    """Say whether a config, with those nested in it, is known to be as narrow as a shrunk one and not much deeper."""
    return bool(_widths(values)) and not are_large(values)


def are_large(values: dict[str, Any]) -> bool:
    return (
        any(width > WIDTH for width in _widths(values))
        or any(values[name] > _MOST_TINY_LAYERS for name in depth_fields(values))
        or any(are_large(value) for name, value in values.items() if _is_config(name, value))
    )


def _widths(values: dict[str, Any]) -> list[int]:
    found = []
    for name, value in values.items():
        if _is_config(name, value):
            found += _widths(value)
        elif _MAIN_WIDTH.fullmatch(name):
            found += filter(is_count, value if isinstance(value, list | tuple) else [value])
    return found


def _is_config(name: str, value: Any) -> bool:
    return isinstance(value, dict) and name != "quantization_config" and ("model_type" in value or "config" in name)


def _limit(name: str, width: int) -> int | None:
    return next((limit for pattern, limit in _limits(width) if pattern.fullmatch(name)), None)


def shrunk_fields(
    values: dict[str, Any], aliases: dict[str, str], layers: int | None = None, size: int = WIDTH
) -> dict[str, Any]:
    """Return small values for one config's fields. `aliases` maps the usual names of fields to this config's own."""

    def field(name: str) -> str:
        return aliases[name] if aliases.get(name) in values else name

    usual = {own: name for name, own in aliases.items()}
    new = {**values, **with_few_layers(values, field("num_hidden_layers"), layers)}
    for name, value in new.items():
        if limit := _limit(name, size) or _limit(usual.get(name, ""), size):
            new[name] = _limited(value, limit)
    width, heads = field("hidden_size"), field("num_attention_heads")
    _keep_heads(values, new, width, heads)
    _keep_head_parts(values, new)
    _keep_experts(values, new)
    _keep_rotation(values, new, width, heads)
    _keep_outputs(values, new, width)
    for name, value in new.items():
        if "per_layer" in name and isinstance(value, dict):  # these layers override some of the fields
            plain = {key: each for key, each in values.items() if key != name}
            small = {layer: shrunk_fields({**plain, **own}, aliases, layers, size) for layer, own in value.items()}
            new[name] = {layer: {key: small[layer][key] for key in own} for layer, own in value.items()}
    return new


def _limited(value: Any, limit: int) -> Any:
    if isinstance(value, list | tuple):
        return [_limited(each, limit) for each in value]
    if type(value) is not int:
        return value
    if limit == _HEADS and value == 3:  # three heads would not divide the width
        return 2
    return max(-limit, min(value, limit))  # a layer's index may count from the end


def _keep_heads(old: dict[str, Any], new: dict[str, Any], width: str, heads: str) -> None:
    """Heads that together spanned a width still do, and keys that had a head for each query still have."""
    counts = {name: value for name, value in old.items() if is_count(value)}
    spans = [(counts[name], new[name]) for name in counts if re.fullmatch(".*d_ssm|attention_hidden_size", name)]
    if width in counts:
        factors = [1, *(value for name, value in counts.items() if name.endswith("expand"))]
        spans += [(factor * old[width], factor * new[width]) for factor in factors]
    for size in filter(_HEAD_WIDTH.fullmatch, counts):
        prefix = re.sub(r"(attention_)?(head_?(dim|size)|d_head|d_kv|kv_channels|dim_head)", "", size)
        named = (f"{prefix}n_heads", f"{prefix}num_heads", f"n_{prefix}heads", *(() if prefix else (heads,)))
        count = next((name for name in named if name in counts), None)
        span = next((after for before, after in spans if count and before == old[count] * old[size]), None)
        if count and span:
            while span // new[count] > old[size] and new[count] < old[count]:
                new[count] = min(2 * new[count], old[count])
            new[size] = span // new[count]
    for name, value in counts.items():
        if _SHARED_HEAD_COUNT.fullmatch(name) and value == old.get(heads):
            new[name] = new[heads]


def _keep_head_parts(old: dict[str, Any], new: dict[str, Any]) -> None:
    """In latent attention a head has a rotated part and a plain one. Other fields repeat the first, or add both."""
    rotated, plain = "qk_rope_head_dim", "qk_nope_head_dim"
    if is_count(old.get(rotated)) and is_count(old.get(plain)):
        known = {old[rotated]: new[rotated], old[rotated] + old[plain]: new[rotated] + new[plain]}
        new.update({name: known[old[name]] for name in ("head_dim", "qk_head_dim") if old.get(name) in known})


def _keep_outputs(old: dict[str, Any], new: dict[str, Any], width: str) -> None:
    """An encoder may hand on the outputs of chosen layers, by their names or side by side with its last one."""
    if len(old.get("out_indices") or ()) == 1 and "depths" not in old:
        new.update(out_indices=None, out_features=None)  # which means the last layer
    for name, chosen in old.items():
        if name.endswith("layers_indices") and chosen and is_count(old.get(width)):
            joined = [key for key, value in old.items() if "output" in key and value == old[width] * (len(chosen) + 1)]
            new.update(dict.fromkeys(joined, new[width] * (len(new[name]) + 1)))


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
