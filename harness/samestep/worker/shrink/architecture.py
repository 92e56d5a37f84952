"""Shrinking a transformers config to a small width and a few layers. The vocabulary and the positions stay."""

from __future__ import annotations

import copy
import inspect
from typing import Any

import transformers

from samestep.worker.shrink.fields import WIDTH, are_tiny, shrunk_fields
from samestep.worker.shrink.layers import without_spare_layers


def is_tiny(config: Any) -> bool:
    return are_tiny(config.to_dict())


def shrink(config: Any, layers: int | None = None, width: int = WIDTH) -> None:
    """Make `config` small, in place. Without a number of `layers`, it keeps one of each kind, and at least two."""
    before, after = _arguments(config, layers, width)
    # The class derives fields and checks them. Only what differs is copied, so the script's own settings stay.
    copy_changes(_build(config, before), _build(config, after), config)


def nested_configs(config: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(config).items() if isinstance(value, transformers.PretrainedConfig)}


def all_configs(config: Any) -> list[Any]:
    return [config, *(each for nested in nested_configs(config).values() for each in all_configs(nested))]


def _build(config: Any, values: dict[str, Any]) -> Any:
    return type(config)(**copy.deepcopy(values))


def _arguments(config: Any, layers: int | None, width: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the arguments that build `config` as it is, and those that build it small."""
    before = without_spare_layers(config.to_dict(), config.attribute_map)
    before.pop("quantization_config", None)
    after = shrunk_fields(before, config.attribute_map, layers, width)
    for name, nested in nested_configs(config).items():
        before[name], after[name] = _arguments(nested, layers, width)
    declared = {name for kind in inspect.getmro(type(config))[:-1] for name in inspect.signature(kind).parameters}
    declared |= {stored for name, stored in config.attribute_map.items() if name in declared}
    undeclared = {name for name, value in before.items() if name not in declared and type(value) in (int, list)}
    if undeclared:
        rebuilt = _build(config, {name: value for name, value in before.items() if name not in undeclared})
        for name in undeclared:
            if getattr(rebuilt, name, None) == before[name]:  # the class derives it, and will do so again
                del before[name], after[name]
    return before, after


def copy_changes(before: Any, after: Any, config: Any) -> None:
    """Change in `config` whatever differs between the configs `before` and `after`."""
    nested = nested_configs(config)
    for name, value in list(vars(after).items()):
        if name in nested and type(value) is type(nested[name]) is type(vars(before).get(name)):
            copy_changes(vars(before)[name], value, nested[name])
        elif name not in vars(before) or vars(before)[name] != value:
            vars(config)[name] = value
    for name in vars(before).keys() - vars(after).keys():
        vars(config).pop(name, None)
