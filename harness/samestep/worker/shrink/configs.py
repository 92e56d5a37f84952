"""Configs are shrunk as they are read, so that a script which sizes its own layers by one gets the small sizes."""

from __future__ import annotations

import contextlib
import copy
import os
import threading
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import transformers

from samestep.virtual.core import hollow
from samestep.worker.compat import loading_api
from samestep.worker.refusals import Misconfigured
from samestep.worker.shrink import architecture

#: A field that marks a config whose size is settled. It is saved with a model, which is then not shrunk again.
MARK = "samestep_source"
#: By its mark, each config that this process has shrunk: as it was read, and as the script was given it.
_shrunk: dict[str, tuple[Any, Any]] = {}
_state = threading.local()


class Unfetchable(Misconfigured, OSError):
    """A config cannot be fetched. Tokenizers catch the OSError and carry on, as they do without samestep."""

    @classmethod
    def of(cls, name: object, error: BaseException) -> Unfetchable:
        reason = next(iter(str(error).strip().splitlines()), "").split(". ")[0].rstrip(".")
        return cls(
            f"cannot fetch the config of {name} ({reason}); check the name, set HF_TOKEN if the model is gated, "
            "or name a folder that holds its config.json and tokenizer (no weights are needed)"
        )


def read_config(folder: Path, read: Callable[..., Any], cls: Any, *args: Any, **kwargs: Any) -> Any:
    """Stand in for `from_pretrained` of a config class."""
    if getattr(_state, "unaltered", False):
        return read(cls, *args, **kwargs)
    name = args[0] if args else kwargs.get("pretrained_model_name_or_path")
    with unaltered(name):
        result = read(cls, *args, **kwargs)
    config = result[0] if isinstance(result, tuple) else result
    if not is_settled(config):
        # A config that resists is refused only if a model is built from it. A tokenizer may be all that needs it.
        with contextlib.suppress(Exception):
            shrink_and_mark(config, str(name))
    return result


@contextlib.contextmanager
def unaltered(name: object) -> Iterator[None]:
    """Let the config called `name` be read as it is."""
    try:
        with mock.patch.object(_state, "unaltered", True, create=True):
            yield
    except OSError as error:
        raise Unfetchable.of(name, error) from None


def is_settled(config: Any) -> bool:
    return MARK in vars(config) or architecture.is_tiny(config)


def shrink_and_mark(config: Any, name: str) -> None:
    originals = architecture.all_configs(copy.deepcopy(config))
    if not hollow.is_on:
        architecture.shrink(config)
    # Each nested config has a mark of its own, because a model may be built from it alone.
    pairs = list(zip(originals, architecture.all_configs(config), strict=True))
    for original, small in pairs:
        vars(small)[MARK] = f"{name}#{zlib.crc32(original.to_json_string(use_diff=False).encode()):08x}"
    _shrunk.update({vars(small)[MARK]: (original, copy.deepcopy(small)) for original, small in pairs})


def sizes(name: str) -> tuple[int, int]:
    """Return the largest value of a field among the configs that this process has shrunk, before and after."""
    return max(all_sizes(name), default=(1, 1))


def all_sizes(name: str) -> list[tuple[int, int]]:
    pairs = ((getattr(full, name, None), getattr(small, name, None)) for full, small in _shrunk.values())
    return [(full, small) for full, small in pairs if isinstance(full, int) and small]


def source_name(config: Any) -> str:
    """Return the name by which `config` was read, or nothing if the script made it."""
    return str(vars(config).get(MARK, "").rpartition("#")[0])


def at_full_size(config: Any) -> Any:
    """Return the config that the script would hold without samestep, with whatever it has changed since reading it."""
    if vars(config).get(MARK) in _shrunk:
        original, given = _shrunk[vars(config)[MARK]]
        full = copy.deepcopy(original)
        architecture.copy_changes(given, copy.deepcopy(config), full)
        return full
    full = copy.deepcopy(config)
    vars(full).update({name: at_full_size(nested) for name, nested in architecture.nested_configs(config).items()})
    return full


def hub_arguments(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {key: kwargs[key] for key in loading_api.HUB_ARGUMENTS if kwargs.get(key) is not None}


def fetch(name: str | os.PathLike[str], file: str, hub: dict[str, Any]) -> Path | None:
    """Return one file of a folder or of a model on the hub, or None if it cannot be had."""
    try:
        found = transformers.utils.cached_file(str(name), file, _raise_exceptions_for_missing_entries=False, **hub)
    except (OSError, ValueError):
        return None
    return Path(found) if found else None
