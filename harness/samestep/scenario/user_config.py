"""A user's own accelerate or DeepSpeed config file, as a case's `parallelism`."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samestep.records.layout import MODES, Mode
from samestep.scenario.document import Document, Route, read_document
from samestep.scenario.names import known_name, nearest_name, unknown_name

SUFFIXES = (".yaml", ".yml", ".json")
_TYPES = ("NO", "MULTI_GPU", "FSDP", "DEEPSPEED")
_PRECISIONS = {"no": "fp32", "bf16": "bf16", "fp16": "fp16"}
_DEEPSPEED_KEYS = {"zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu"}
#: A slip in one of these would silently test something else.
_READ_KEYS = (
    *("distributed_type", "mixed_precision", "fsdp_config", "deepspeed_config", "parallelism_config"),
    *("zero_optimization", "gradient_accumulation_steps", "gradient_clipping"),
)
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
    file = _open(path)
    if file.get("distributed_type") is not None:
        return _accelerate(file)
    if file.section().keys() & _DEEPSPEED_KEYS:
        return _deepspeed(file, file.section())
    raise file.document.error(
        (), "neither an accelerate config (no distributed_type) nor DeepSpeed's (no zero_optimization)"
    )


def _open(path: Path) -> _File:
    """Both libraries write their keys in lower case."""
    document = read_document(path)

    def lowered(value: Any, route: Route) -> Any:
        if not isinstance(value, dict):
            return value
        keys = [key.lower() for key in value]
        for index, key in enumerate(value):
            if keys[index] in keys[:index]:
                raise document.error((*route, key), f"{keys[index]!r} is given twice")
        return {key.lower(): lowered(item, (*route, key)) for key, item in value.items()}

    data = lowered(document.data, ())
    lines = {tuple(str(part).lower() for part in route): line for route, line in document.lines.items()}
    file = _File(Document(path, data, dict(lines.items())))
    for key in data if isinstance(data, dict) else ():
        if key not in _READ_KEYS and (nearest := nearest_name(key, _READ_KEYS, 0.9)):
            raise file.document.error((key,), f"unknown key {key!r}; did you mean {nearest!r}?")
    return file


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
        value = int(value) if isinstance(value, float) and value.is_integer() else value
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
    sizes = file.section("parallelism_config")
    if any(key.endswith(("tp_size", "cp_size", "sp_size")) and size not in (1, None) for key, size in sizes.items()):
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
        other = _open(found)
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
        if file.flag(key, "enabled") and implied.setdefault("precision", precision) != precision:
            raise file.document.error((key, "enabled"), "bf16 and fp16 are both enabled; choose one")
    if accumulation := file.number("gradient_accumulation_steps"):
        if not accumulation.is_integer():
            raise file.document.error(
                ("gradient_accumulation_steps",), f"{accumulation} is not a whole number of steps"
            )
        implied["grad_accum"] = int(accumulation)
    return UserConfig(mode, content, implied, file.number("gradient_clipping") or None)
