"""Choosing the few layers that a shrunk model keeps, and rewriting the fields of a config that describe layers."""

from __future__ import annotations

import re
from typing import Any, TypeGuard

#: The fields that count layers.
_DEPTH = re.compile(r"(.*_)?((num|n)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|depth)")
#: The fields that count the layers of one kind at the start of a model, or at its end.
_LEADING = re.compile(r"first_k_dense.*|.*(dense|window)_layers|.*layers?_start_index")
_TRAILING = re.compile(r".*shared_layers")
#: The fields that count layers which come after those of the model proper.
_EXTRA = re.compile(r".*(nextn|mtp).*_layers")
_INDICES = re.compile(r".*(layers|layer_ids?|indices|indexes|idxs?|layers_enum)")
_PERIOD = re.compile(
    r".*(layer_(period|freq|step|interval)|(attention|attn)_interval|sparse_step|window_pattern|every_n_layers)"
)
_USUAL, _MOST = 2, 4


def is_count(value: Any) -> TypeGuard[int]:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0


def depth_fields(values: dict[str, Any]) -> list[str]:
    return [
        name
        for name, value in values.items()
        if is_count(value) and _DEPTH.fullmatch(name)
        if not any(pattern.fullmatch(name) for pattern in (_LEADING, _TRAILING, _EXTRA))
    ]


def without_spare_layers(values: dict[str, Any], aliases: dict[str, str]) -> dict[str, Any]:
    """A script that lowers the number of layers leaves their list too long, which a config's class would reject."""
    depth = values.get(aliases.get("num_hidden_layers", "num_hidden_layers"))
    return {
        name: value[:depth] if name.endswith("layer_types") and value and is_count(depth) else value
        for name, value in values.items()
    }


def with_few_layers(values: dict[str, Any], main: str, layers: int | None) -> dict[str, Any]:
    """Return the changes that leave `layers` layers, or else one of each kind. The field `main` counts them."""
    counts = depth_fields(values)
    changes: dict[str, Any] = {name: min(values[name], layers or _USUAL) for name in counts}
    main = counts[0] if main not in values and len(counts) == 1 else main
    if not is_count(depth := values.get(main)):
        return changes
    parts = [name for name in counts if name != main]
    if len(parts) > 1 and sum(values[name] for name in parts) == depth:
        changes.update(dict.fromkeys(parts, 1))
        layers = len(parts)
    for name, value in values.items():
        if "layers_per_" in name and is_count(value) and depth % value == 0:
            changes[name], layers = 1, depth // value
    columns = {name: column for name, value in values.items() if (column := _by_layer(name, value, depth))}
    kept = _one_of_each_kind(columns, depth, layers)
    changes[main] = len(kept)
    if len(kept) == depth:
        return changes
    changes.update({name: _for_kept(name, values[name], column, kept) for name, column in columns.items()})
    for name, value in values.items():
        if is_count(value) and _PERIOD.fullmatch(name) and value > len(kept):
            changes[name] = len(kept)
            if is_count(values.get(offset := name.replace("period", "offset"))) and offset != name:
                changes[offset] = min(values[offset], len(kept) - 1)
    return changes


def _by_layer(name: str, value: Any, depth: int) -> list[Any] | None:
    """Return what a field says about each layer, if it describes layers."""
    layers = range(depth)
    if is_count(value) and _LEADING.fullmatch(name):
        return [n < value for n in layers]
    if is_count(value) and _TRAILING.fullmatch(name):
        return [n >= depth - value for n in layers]
    if isinstance(value, str) and "pattern" in name and len(value) == depth:
        return list(value)
    if isinstance(value, dict) and "per_layer" in name:
        return [{int(key): each for key, each in value.items()}.get(n) for n in layers]
    if not (isinstance(value, list | tuple) and value) or re.search("token|factor|section|architectures|^out_", name):
        return None
    if _lists_indices(name, value, depth):
        return [n in value for n in layers]
    if _lists_repeats(name, value):
        value = [kind for kinds, times in value for kind in list(kinds) * times]
    if len(value) == depth or name.endswith("_types") or (len(value) > depth and "layer" in name):
        return [value[n % len(value)] for n in layers]
    return None


def _for_kept(name: str, value: Any, column: list[Any], kept: list[int]) -> Any:
    """Write a field for the kept layers, in the form that it had."""
    chosen = [column[n] for n in kept]
    if isinstance(value, int):
        return sum(chosen)
    if isinstance(value, str):
        return "".join(chosen)
    if isinstance(value, dict):
        return {str(n): each for n, each in enumerate(chosen) if each is not None}
    if _lists_indices(name, value, len(column)):
        return [n for n, listed in enumerate(chosen) if listed]
    if "source" in name:  # each layer names the one that it reads from
        return [kept.index(source) if source in kept else n for n, source in enumerate(chosen)]
    return [[chosen, 1]] if _lists_repeats(name, value) else chosen


def _lists_indices(name: str, value: Any, depth: int) -> bool:
    if not (_INDICES.fullmatch(name) and all(type(n) is int for n in value)):
        return False
    return len(value) < depth or len(set(value)) == len(value) > 2


def _lists_repeats(name: str, value: Any) -> bool:
    return name.endswith("_types") and all(isinstance(each, list | tuple) and len(each) == 2 for each in value)


def _one_of_each_kind(columns: dict[str, list[Any]], depth: int, layers: int | None) -> list[int]:
    """Keep the first layer to show each value of each column, and fill up with the first of the others."""
    firsts = {0}
    for name, column in columns.items():
        kinds = list(map(repr, column))
        if _TRAILING.fullmatch(name):
            firsts.add(depth - 1)
        elif len(set(kinds)) <= _MOST and "window_layers" not in name:
            firsts |= {kinds.index(kind) for kind in kinds}
    count = layers or min(depth, max(_USUAL, min(len(firsts), _MOST)))
    spare = [n for n in range(depth) if n not in firsts]
    return sorted([*sorted(firsts), *spare, *[depth - 1] * count][:count])
