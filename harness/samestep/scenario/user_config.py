"""A user's own accelerate or DeepSpeed config file, as a case's `parallelism`."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samestep.scenario.document import Document, Route, read_document
from samestep.scenario.names import known_name, unknown_name
from samestep.scenario.vocabulary import MODES, Mode

SUFFIXES = (".yaml", ".yml", ".json")
_TYPES = ("NO", "MULTI_GPU", "FSDP", "DEEPSPEED")
_PRECISIONS = {"no": "fp32", "bf16": "bf16", "fp16": "fp16"}
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
#: accelerate's own short form of a DeepSpeed config.
_INLINE_ZERO = {"offload_optimizer_device": "offload_optimizer", "offload_param_device": "offload_param"}


@dataclass(frozen=True)
class UserConfig:
    mode: Mode
    #: The FSDP section of an accelerate config, or a whole DeepSpeed config.
    section: dict[str, Any]
    #: Settings that the file decides unless the scenario gives them.
    implied: dict[str, Any]
    max_grad_norm: float | None = None
    zero3_init: bool = True


def read_user_config(path: str) -> UserConfig:
    status = Path(path).stat()
    return _read(Path(path), status.st_mtime_ns, status.st_size)


@functools.cache
def _read(path: Path, *_version: int) -> UserConfig:
    file = _File(read_document(path))
    if file.get("distributed_type") is not None:
        return _accelerate(file)
    if file.get("zero_optimization") is not None:
        return _deepspeed(file, file.section())
    raise file.document.error(
        (), "neither an accelerate config (no distributed_type) nor DeepSpeed's (no zero_optimization)"
    )


class _File:
    def __init__(self, document: Document) -> None:
        self.document = document

    def get(self, *route: str) -> Any:
        """None for what is missing or left to `auto`."""
        value = self.document.data
        for key in route:
            value = value.get(key) if isinstance(value, dict) else None
        return None if isinstance(value, str) and value.lower() == "auto" else value

    def section(self, *route: str) -> dict[str, Any]:
        value = self.get(*route)
        if value is not None and not isinstance(value, dict):
            raise self._error(route, "must be a mapping of keys to values")
        return dict(value or {})

    def choice(self, names: Any, default: str, *route: str) -> str:
        value = self.get(*route)
        text = default if value is None else "no" if value is False else str(value)
        name = known_name(text, names)
        if name is None:
            raise self._error(route, unknown_name("value", text, names))
        return name

    def flag(self, *route: str) -> bool | None:
        value = self.get(*route)
        if value is not None and str(value).lower() not in _WORDS:
            raise self._error(route, f"must be true or false, not {value!r}")
        return None if value is None else _WORDS[str(value).lower()]

    def number(self, *route: str) -> float | None:
        value = self.get(*route)
        if value is not None and (
            isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1e30
        ):
            raise self._error(route, f"must be a number, not {value!r}")
        return None if value is None else float(value)

    def _error(self, route: Route, message: str) -> Exception:
        return self.document.error(route, f"{'.'.join(map(str, route))}: {message}")


def _accelerate(file: _File) -> UserConfig:
    kind = file.choice(_TYPES, "NO", "distributed_type")
    if file.section("parallelism_config"):
        raise file.document.error(("parallelism_config",), "tensor, context and sequence parallelism are not supported")
    if kind == "DEEPSPEED":
        config = _accelerate_deepspeed(file)
    elif kind == "FSDP":
        config = UserConfig(_fsdp_mode(file), file.section("fsdp_config"), {})
    else:
        config = UserConfig(MODES["ddp" if kind == "MULTI_GPU" else "single"], {}, {})
    implied = dict(config.implied)
    if file.get("mixed_precision") is not None:
        implied["precision"] = _PRECISIONS[file.choice(_PRECISIONS, "no", "mixed_precision")]
    return dataclasses.replace(config, implied=implied)


def _fsdp_mode(file: _File) -> Mode:
    version = file.choice(("1", "2"), "1", "fsdp_config", "fsdp_version")
    strategies = [file.get("fsdp_config", key) for key in ("fsdp_sharding_strategy", "fsdp_reshard_after_forward")]
    shards = version == "2" or not any(str(strategy).upper() in ("NO_SHARD", "3") for strategy in strategies)
    offloads = bool(file.flag("fsdp_config", "fsdp_offload_params"))
    return Mode(f"fsdp{version}", shards, shards, offloads_parameters=offloads, offloads_optimizer=offloads)


def _accelerate_deepspeed(file: _File) -> UserConfig:
    if named := file.get("deepspeed_config", "deepspeed_config_file"):
        # accelerate takes the path from the folder that it is started in, which is mostly a parent of the config's.
        places = [folder / str(named) for folder in (*file.document.path.parents, Path.cwd())]
        found = next((place for place in places if place.is_file()), None)
        if found is None:
            raise file.document.error(("deepspeed_config", "deepspeed_config_file"), f"there is no file {named}")
        other = _File(read_document(found))
        config = _deepspeed(other, other.section())
    else:
        zero: dict[str, Any] = {
            "stage": int(file.choice(tuple("0123"), "2", "deepspeed_config", "zero_stage")),
            "stage3_gather_16bit_weights_on_model_save": bool(file.flag("deepspeed_config", "zero3_save_16bit_model")),
        }
        for key, name in _INLINE_ZERO.items():
            zero[name] = {"device": file.choice(("none", "cpu"), "none", "deepspeed_config", key)}
        numbers = {
            key: file.number("deepspeed_config", key) for key in ("gradient_clipping", "gradient_accumulation_steps")
        }
        data = {"zero_optimization": zero, **numbers}
        config = _deepspeed(_File(Document(file.document.path, data)), data)
    return dataclasses.replace(config, zero3_init=file.flag("deepspeed_config", "zero3_init_flag") is not False)


def _deepspeed(file: _File, content: dict[str, Any]) -> UserConfig:
    file.section("zero_optimization")
    stage = int(file.choice(tuple("0123"), "0", "zero_optimization", "stage"))

    def offloads(part: str) -> bool:
        return file.choice(("none", "cpu"), "none", "zero_optimization", part, "device") == "cpu"

    mode = Mode(
        f"zero{stage}",
        shards_parameters=stage == 3,
        shards_optimizer=stage > 0,
        offloads_parameters=stage == 3 and offloads("offload_param"),
        offloads_optimizer=stage > 0
        and (offloads("offload_optimizer") or bool(file.flag("zero_optimization", "cpu_offload"))),
    )
    implied: dict[str, Any] = {}
    for key, precision in (("bf16", "bf16"), ("bfloat16", "bf16"), ("fp16", "fp16")):
        if file.flag(key, "enabled"):
            implied["precision"] = precision
    if accumulation := int(file.number("gradient_accumulation_steps") or 0):
        implied["grad_accum"] = accumulation
    return UserConfig(mode, content, implied, file.number("gradient_clipping") or None)
