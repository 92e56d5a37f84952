"""A user's own accelerate or DeepSpeed config file, as a case's `parallelism`."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samestep.records.layout import MODES, Mode
from samestep.records.source import file_state
from samestep.scenario import config_keys
from samestep.scenario.document import Document, Route, read_document
from samestep.scenario.names import known_name, unknown_name

SUFFIXES = (".yaml", ".yml", ".json")
_TYPES = ("NO", "MULTI_GPU", "FSDP", "DEEPSPEED")
_PRECISIONS = {"no": "fp32", "bf16": "bf16", "fp16": "fp16"}
_DEEPSPEED_KEYS = {"zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu"}
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
#: accelerate's own short form of a DeepSpeed config.
_INLINE_ZERO = {"offload_optimizer_device": "offload_optimizer", "offload_param_device": "offload_param"}
#: Where a DeepSpeed config may spell out a number that the Trainer insists on having too.
_TRAINER_NUMBERS = {
    "max_grad_norm": ("gradient_clipping",),
    "learning_rate": ("scheduler", "params", "warmup_max_lr"),
    "warmup_steps": ("scheduler", "params", "warmup_num_steps"),
    "adam_epsilon": ("optimizer", "params", "eps"),
    "weight_decay": ("optimizer", "params", "weight_decay"),
}
_AXES = ("dp_replicate", "dp_shard", "tp", "cp", "sp")


@dataclass(frozen=True)
class UserConfig:
    """What a user's config file asks for: a mode, the section that is passed on, and settings that follow from it."""

    mode: Mode
    #: The FSDP section of an accelerate config, or a whole DeepSpeed config.
    section: dict[str, Any]
    #: Settings that the file decides unless the scenario gives them.
    implied: dict[str, Any]
    #: The training arguments that must agree with the file.
    trainer_args: dict[str, Any] = dataclasses.field(default_factory=dict)
    zero3_init: bool = True
    #: The keys of accelerate's `parallelism_config` that are not sizes.
    mesh_options: dict[str, Any] | None = None
    #: The keys that have no part in the case.
    left_out: tuple[str, ...] = ()


#: Each config that was read, with the state of every file that it was read from.
_known: dict[str, tuple[UserConfig, dict[str, str]]] = {}


def read_user_config(path: str) -> UserConfig:
    if path not in _known or any(file_state(file) != state for file, state in _known[path][1].items()):
        states: dict[str, str] = {}
        _known[path] = _read(_open(Path(path), states)), states
    return _known[path][0]


def _read(file: _File) -> UserConfig:
    if file.get("distributed_type") is not None:
        return _accelerate(file)
    if file.section().keys() & _DEEPSPEED_KEYS:
        return _deepspeed(file, file.section())
    raise file.document.error(
        (), "neither an accelerate config (no distributed_type) nor DeepSpeed's (no zero_optimization)"
    )


def _open(path: Path, states: dict[str, str]) -> _File:
    """Read a config file and note its state. accelerate and DeepSpeed both write their keys in lower case."""
    states[str(path)] = file_state(str(path))
    document = read_document(path)

    def lowered(value: Any, route: Route) -> Any:
        if not isinstance(value, dict):
            return value
        keys = [config_keys.spelling(key, route) for key in value]
        for index, key in enumerate(value):
            if keys[index] in keys[:index]:
                raise document.error((*route, key), f"{keys[index]!r} is given twice")
        return {new: lowered(value[old], (*route, old)) for new, old in zip(keys, value, strict=True)}

    data = lowered(document.data, ())
    lines = {tuple(str(part).lower() for part in route): line for route, line in document.lines.items()}
    plain = Document(path, data, dict(lines.items()))
    config_keys.refuse_misspellings(plain)
    return _File(plain, states)


class _File:
    def __init__(self, document: Document, states: dict[str, str]) -> None:
        self.document = document
        self.states = states

    def get(self, *route: str) -> Any:
        """Return the value under these keys, or None if it is missing or left to `auto`."""
        value = self.document.at(*route)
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

    def count(self, *route: str) -> int | None:
        number = self.number(*route)
        if number is not None and not number.is_integer():
            raise self._error(route, f"must be a whole number, not {number}")
        return None if number is None else int(number)

    def _error(self, route: Route, message: str) -> Exception:
        return self.document.error(route, f"{'.'.join(map(str, route))}: {message}")


def _accelerate(file: _File) -> UserConfig:
    kind = file.choice(_TYPES, "NO", "distributed_type")
    if kind == "DEEPSPEED":
        config = _accelerate_deepspeed(file)
    elif kind == "FSDP":
        config = UserConfig(_fsdp_mode(file), file.section("fsdp_config"), {})
    else:
        config = UserConfig(MODES["ddp" if kind == "MULTI_GPU" else "single"], {}, {})
    implied = dict(config.implied)
    if file.get("mixed_precision") is not None:
        implied["precision"] = _PRECISIONS[file.choice(_PRECISIONS, "no", "mixed_precision")]
    left_out = tuple(config_keys.left_out(file.document, kind))
    return _with_mesh(file, dataclasses.replace(config, implied=implied, left_out=left_out))


def _with_mesh(file: _File, config: UserConfig) -> UserConfig:
    section, mode = "parallelism_config", config.mode
    keys = [f"{section}_{axis}_size" for axis in _AXES]
    options = {key: value for key, value in file.section(section).items() if key not in keys}
    if stray := next((key for key in options if not key.startswith(f"{section}_") or key.endswith("_size")), None):
        raise file.document.error((section, stray), unknown_name("key", stray, keys))
    replicate, shard, tensor, context, sequence = sizes = [file.count(section, key) or 1 for key in keys]
    if math.prod(sizes) == 1:
        return config
    for key, size, is_possible, need in (
        (keys[1], shard, mode.fsdp_version == 2 or mode.zero_stage is not None, "FSDP2 or DeepSpeed"),
        (keys[2], tensor, mode.fsdp_version == 2 or mode.wrapper == "ddp", "FSDP2 or MULTI_GPU"),
        (keys[3], context, mode.fsdp_version == 2, "FSDP2"),
        (keys[4], sequence, mode.zero_stage is not None, "DeepSpeed"),
    ):
        if size > 1 and not is_possible:
            raise file.document.error((section, key), f"{key} needs {need}")
    mode = dataclasses.replace(
        mode,
        wrapper="tp" if mode.wrapper == "ddp" and tensor > 1 else mode.wrapper,
        replicate=replicate if mode.fsdp_version == 2 else 1,
        tensor=max(tensor, mode.tensor),
        context=max(context * sequence, mode.context),
        default_gpus=math.prod(sizes),
    )
    return dataclasses.replace(config, mode=mode, mesh_options=options or None)


def _fsdp_mode(file: _File) -> Mode:
    version = file.choice(("1", "2"), "1", "fsdp_config", "fsdp_version")
    strategies = [file.get("fsdp_config", key) for key in ("fsdp_sharding_strategy", "fsdp_reshard_after_forward")]
    shards = version == "2" or not any(str(strategy).upper() in ("NO_SHARD", "3") for strategy in strategies)
    offloads = bool(file.flag("fsdp_config", "fsdp_offload_params"))
    is_hybrid = version == "1" and any("HYBRID" in str(name).upper() or str(name) in ("4", "5") for name in strategies)
    return Mode(f"fsdp{version}", shards, shards, offloads, offloads, shards_within_node=is_hybrid)


def _accelerate_deepspeed(file: _File) -> UserConfig:
    if named := file.get("deepspeed_config", "deepspeed_config_file"):
        # accelerate takes the path from the folder that it is started in, which is mostly a parent of the config's.
        places = [folder / str(named) for folder in (*file.document.path.parents, Path.cwd())]
        found = next((place for place in places if place.is_file()), None)
        if found is None:
            raise file.document.error(("deepspeed_config", "deepspeed_config_file"), f"there is no file {named}")
        if twice := next((key for key in file.section("deepspeed_config") if key in config_keys.SHORT_FORM), None):
            message = f"accelerate refuses {twice} beside deepspeed_config_file; set it in {named}"
            raise file.document.error(("deepspeed_config", twice), message)
        other = _open(found, file.states)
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
        # accelerate leaves to the Trainer what its short form does not give.
        data = {"zero_optimization": zero, **{key: "auto" if n is None else n for key, n in numbers.items()}}
        config = _deepspeed(_File(Document(file.document.path, data), file.states), data)
    return dataclasses.replace(config, zero3_init=file.flag("deepspeed_config", "zero3_init_flag") is not False)


def _deepspeed(file: _File, content: dict[str, Any]) -> UserConfig:
    file.section("zero_optimization")
    stage = int(file.choice(tuple("0123"), "0", "zero_optimization", "stage"))

    def offloads(part: str) -> bool:
        return file.choice(("none", "cpu"), "none", "zero_optimization", part, "device") == "cpu"

    tensor, context = file.count("tensor_parallel", "autotp_size") or 1, file.count("sequence_parallel_size") or 1
    mode = Mode(
        f"zero{stage}",
        tensor=tensor,
        context=context,
        default_gpus=max(tensor * context, 2),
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
    return UserConfig(mode, content, implied, _trainer_arguments(file))


def _trainer_arguments(file: _File) -> dict[str, Any]:
    arguments: dict[str, Any] = {name: file.number(*route) for name, route in _TRAINER_NUMBERS.items()}
    arguments["warmup_steps"] = file.count(*_TRAINER_NUMBERS["warmup_steps"])
    arguments["learning_rate"] = file.number("optimizer", "params", "lr") or arguments["learning_rate"]
    if isinstance(betas := file.get("optimizer", "params", "betas"), list):
        arguments |= zip(("adam_beta1", "adam_beta2"), betas, strict=False)
    return {name: value for name, value in arguments.items() if value is not None}
