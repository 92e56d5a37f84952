"""Choosing the few layers that a shrunk model keeps, and rewriting the fields of a config that describe layers."""

from __future__ import annotations

import re
from typing import Any

#: The fields that count layers.
DEPTH = re.compile(r"(.*_)?((num|n)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|depth)")
#: The fields that count the layers of one kind at the start or the end of a model.
_SPECIAL_COUNT = re.compile(r"first_k_dense.*|.*(dense|shared|nextn|mtp|window|moe).*_layers|.*layers?_start_index")
_INDICES = re.compile(r".*(layers|layer_ids?|indices|indexes|idxs?|feature_layer|layers_enum)")
_PERIOD = re.compile(
    r".*(layer_(period|freq|step|interval)|(attention|attn)_interval|sparse_step|window_pattern|every_n_layers)"
)
_USUAL, _MOST = 2, 4


def is_count(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0


def depth_fields(values: dict[str, Any]) -> list[str]:
    return [
        name
        for name, value in values.items()
        if is_count(value) and DEPTH.fullmatch(name) and not _SPECIAL_COUNT.fullmatch(name)
    ]


def with_few_layers(values: dict[str, Any], main: str, layers: int | None) -> dict[str, Any]:
    """Return the changes that leave `layers` layers, or else one of each kind. The field `main` counts them."""
    changes: dict[str, Any] = {name: min(values[name], layers or _USUAL) for name in depth_fields(values)}
    if not is_count(depth := values.get(main)):
        return changes
    assert depth is not None
    indices = {name: value for name, value in values.items() if _lists_indices(name, value, depth)}
    per_layer = {
        name: value for name, value in values.items() if name not in indices and _lists_layers(name, value, depth)
    }
    columns = [*per_layer.values(), *([n in listed for n in range(depth)] for listed in indices.values())]
    kept = _one_of_each_kind(columns, depth, layers)
    changes[main] = len(kept)
    if len(kept) == depth:
        return changes
    for name, value in per_layer.items():
        chosen = [value[n] for n in kept]
        changes[name] = "".join(chosen) if isinstance(value, str) else chosen
    for name, value in indices.items():
        if "feature" in name or "visual" in name or min(value) < 0:  # others read these outputs, so their number stays
            changes[name] = [max(-len(kept), min(n, len(kept) - 1)) for n in value]
        else:
            changes[name] = [new for new, old in enumerate(kept) if old in value]
    for name, value in values.items():
        if is_count(value) and _SPECIAL_COUNT.fullmatch(name):
            changes[name] = min(value, len(kept) if value >= depth else len(kept) // 2)
        elif is_count(value) and _PERIOD.fullmatch(name) and value > len(kept):
            changes[name] = len(kept)
            if is_count(values.get(offset := name.replace("period", "offset"))) and offset != name:
                changes[offset] = min(values[offset], len(kept) - 1)
    return changes


def _lists_indices(name: str, value: Any, depth: int) -> bool:
    if not (isinstance(value, list | tuple) and value and _INDICES.fullmatch(name)):
        return False
    return all(type(n) is int for n in value) and (len(value) < depth or len(set(value)) == len(value) > 2)


def _lists_layers(name: str, value: Any, depth: int) -> bool:
    if isinstance(value, str):
        return len(value) == depth and "pattern" in name
    if not isinstance(value, list | tuple) or re.search("token|factor|section|architectures", name):
        return False
    return len(value) == depth or (len(value) > depth and "layer" in name)


def _one_of_each_kind(columns: list[Any], depth: int, layers: int | None) -> list[int]:
    """Each column says something about every layer. The first layer to show each of its values is kept."""
    firsts = {0}
    for column in columns:
        kinds = [repr(kind) for kind in column[:depth]]
        if len(set(kinds)) <= _MOST:
            firsts |= {kinds.index(kind) for kind in kinds}
    count = layers or min(depth, max(_USUAL, min(len(firsts), _MOST)))
    spare = [n for n in range(depth) if n not in firsts]
    return sorted([*sorted(firsts), *spare, *[depth - 1] * count][:count])
