"""The settings of a case, and how each is validated."""

from __future__ import annotations

import datetime
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, ValidationInfo, model_validator

from samestep.scenario import user_config, vocabulary
from samestep.scenario.document import WrittenFloat
from samestep.scenario.names import known_name, unknown_name
from samestep.scenario.requirements import normalize_requirement
from samestep.scenario.user_config import UserConfig, read_user_config

MAX_RANKS = 16
_MAX_BATCH = 1024

#: Config fields that other settings decide, with that setting. Overriding one would make the reference unequal.
_DECIDED_ELSEWHERE = {
    "per_device_train_batch_size": "batch_size",
    "gradient_accumulation_steps": "grad_accum",
    "max_steps": "steps",
    "total_episodes": "steps",
    "bf16": "precision",
    "fp16": "precision",
    "fsdp": "parallelism",
    "deepspeed": "parallelism",
    "seed": "seed",
}


class KeyProblem(ValueError):
    """A fault in one key of a mapping, so that the error can point at the key's line."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class Section(BaseModel):
    """A mapping of a scenario file. It takes its keys in any letter case and refuses unknown ones."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known: dict[str, Any] = {}
        for key, value in data.items():
            name = known_name(key, cls.model_fields)
            if name is None:
                raise KeyProblem(key, unknown_name("key", key, cls.model_fields))
            if name in known:
                raise KeyProblem(key, f"{name!r} is given twice")
            known[name] = value
        return known


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def as_text(value: Any) -> Any:
    """A number that is meant as text, such as a version, as it was written."""
    if isinstance(value, WrittenFloat):
        return value.text
    return str(value) if type(value) is int else value


def _one_value(value: Any) -> Any:
    if isinstance(value, list):
        raise ValueError("takes one value here; a list of values belongs under `matrix`")
    if value is None:
        raise ValueError("has no value")
    return value


def one_of(what: str, names: Collection[str]) -> Callable[[Any], str]:
    def choose(value: Any) -> str:
        name = known_name(str(_one_value(value)), names)
        if name is None:
            raise ValueError(unknown_name(what, value, names))
        return name

    return choose


def _folder(info: ValidationInfo) -> Path:
    """Where relative paths start: beside the scenario file."""
    return Path(info.context["folder"]) if info.context else Path.cwd()


def _trainer(value: Any, info: ValidationInfo) -> str:
    if not isinstance(value, str) or ".py" not in value:
        return one_of("trainer", vocabulary.TRAINERS)(value)
    file, _, function = value.rpartition(":")
    if not file.endswith(".py") or not function.isidentifier():
        raise ValueError(f"a trainer of your own is written path.py:function, not {value!r}")
    path = (_folder(info) / Path(file).expanduser()).resolve()
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    return f"{path}:{function}"


def _parallelism(value: Any, info: ValidationInfo) -> str:
    if not isinstance(value, str) or not value.lower().endswith(user_config.SUFFIXES):
        return one_of("parallelism", vocabulary.MODES)(value)
    path = (_folder(info) / Path(value).expanduser()).resolve()
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    read_user_config(str(path))  # its faults are reported now, with its own lines
    return str(path)


def _model(value: Any, info: ValidationInfo) -> str:
    if not isinstance(value, str) or known_name(value, vocabulary.MODELS):
        return one_of("model", vocabulary.MODELS)(value)
    folder = (_folder(info) / Path(value).expanduser()).resolve()
    if (folder / "config.json").is_file():
        return str(folder)
    if folder.exists() or value.startswith((".", "/", "~")):
        raise ValueError(f"there is no config.json in {folder}")
    if value.count("/") == 1:
        return value
    raise ValueError(unknown_name("model", value, vocabulary.MODELS) + "; or give a folder, or a hub id as owner/name")


def _number(value: Any) -> Any:
    if isinstance(_one_value(value), bool):
        raise ValueError(f"must be a number, not {str(value).lower()}")
    return value


def _trainer_args(value: Any) -> Any:
    if isinstance(_one_value(value), dict):
        for key in value.keys() & _DECIDED_ELSEWHERE.keys():
            raise KeyProblem(key, f"{key} follows from the setting `{_DECIDED_ELSEWHERE[key]}`; set that instead")
    return value


def _requirement(value: Any, info: ValidationInfo) -> str:
    if isinstance(value, dict) and len(value) == 1:
        ((name, version),) = value.items()
        version = str(as_text(version))
        value = f"{name}=={version}" if version[:1].isdigit() else name + version
    if not isinstance(value, str):
        raise ValueError(f"expected a requirement such as trl==1.12.0, not {value!r}")
    return normalize_requirement(value, _folder(info))


def _requirements(value: Any) -> Any:
    return [{name: version} for name, version in value.items()] if isinstance(value, dict) else as_list(value)


def _date(value: Any) -> Any:
    try:
        return value if value is None else datetime.date.fromisoformat(str(value))
    except ValueError:
        raise ValueError(f"expected a date written YYYY-MM-DD, not {value!r}") from None


Requirements = Annotated[tuple[Annotated[str, BeforeValidator(_requirement)], ...], BeforeValidator(_requirements)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_number)]
CheckName = Annotated[str, BeforeValidator(one_of("check", vocabulary.CHECKS))]


class StackSetting(Section):
    packages: Requirements = ()
    as_of: Annotated[datetime.date | None, BeforeValidator(_date)] = None


class Settings(Section):
    """One point of a matrix."""

    trainer: Annotated[str, BeforeValidator(_trainer)] = "sft"
    parallelism: Annotated[str, BeforeValidator(_parallelism)] = "single"
    quantization: Annotated[str, BeforeValidator(one_of("quantization", vocabulary.QUANTIZATIONS))] = "none"
    adapter: Annotated[str, BeforeValidator(one_of("adapter", vocabulary.ADAPTERS))] = "none"
    precision: Annotated[str, BeforeValidator(one_of("precision", vocabulary.PRECISIONS))] = "fp32"
    model: Annotated[str, BeforeValidator(_model)] = "llama"
    layers: Annotated[Count, Field(le=64)] = 2
    tie_embeddings: bool | None = None
    load_by: Annotated[str, BeforeValidator(one_of("choice", vocabulary.LOADERS))] = "instance"
    ref_model: Annotated[str, BeforeValidator(one_of("ref_model", vocabulary.REF_MODELS))] = "auto"
    gpus: Annotated[Count, Field(le=MAX_RANKS)] = 2
    nodes: Annotated[Count, Field(le=MAX_RANKS)] = 1
    first_gpu: Annotated[int, Field(ge=0, lt=MAX_RANKS), BeforeValidator(_number)] = 0
    choose_gpus_by: Annotated[str, BeforeValidator(one_of("choice", vocabulary.GPU_CHOICES))] = "visible_devices"
    grad_accum: Count = 1
    batch_size: Annotated[Count, Field(le=_MAX_BATCH)] = 16
    steps: Annotated[Count, Field(le=1000)] = 3
    steps_per_epoch: Annotated[Count, Field(le=1000)] | None = None
    ragged_rows: bool = True
    resume_at: Annotated[Count, Field(le=1000)] = 3
    seed: Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(_number)] = 0
    timeout: Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_number)] = 300
    checks: Annotated[tuple[CheckName, ...], BeforeValidator(as_list)] = vocabulary.DEFAULT_CHECKS
    trainer_args: Annotated[dict[str, JsonValue], BeforeValidator(_trainer_args)] = {}
    params: Annotated[dict[str, JsonValue], BeforeValidator(_one_value)] = {}
    stack: Annotated[StackSetting, BeforeValidator(_one_value)] = StackSetting()

    @property
    def user_config(self) -> UserConfig | None:
        return None if self.parallelism in vocabulary.MODES else read_user_config(self.parallelism)

    @property
    def mode(self) -> vocabulary.Mode:
        config = self.user_config
        return config.mode if config else vocabulary.MODES[self.parallelism]

    @property
    def ranks(self) -> int:
        return self.gpus * self.nodes if self.mode.distributed else 1

    def with_implications(self) -> Settings:
        from_file = self.user_config.implied if self.user_config else {}
        implied = {name: value for name, value in from_file.items() if name not in self.model_fields_set}
        if self.quantization != "none":
            implied["adapter"] = "lora"
        if not self.mode.distributed and not self.mode.splits_layers:
            implied["gpus"] = 1
        if not self.mode.distributed and self.nodes > 1:
            implied["nodes"] = 1
        if "grad_accum" in implied and "batch_size" not in self.model_fields_set:
            micro_batches = self.ranks * implied["grad_accum"]
            if self.batch_size % micro_batches and 2 * micro_batches <= _MAX_BATCH:
                implied["batch_size"] = 2 * micro_batches
        return self.model_copy(update=implied) if implied else self

    def why_impossible(self) -> str | None:
        if self.ranks > MAX_RANKS:
            return f"{self.nodes} nodes of {self.gpus} GPUs are more than the limit of {MAX_RANKS} ranks"
        if self.gpus * self.nodes < 2 and (self.mode.distributed or self.mode.splits_layers):
            return f"{Path(self.parallelism).name} needs at least 2 GPUs"
        if self.first_gpu and self.choose_gpus_by == "index" and self.mode.distributed:
            return "each rank takes the GPU of its own number, so only visible_devices can choose others"
        if self.load_by == "path" and (
            self.trainer in ("ppo", "causal_lm") or self.quantization != "none" or self.mode.splits_layers
        ):
            return "only TRL's other trainers load a model by path, and then without quantization or a given device map"
        if self.batch_size % (self.ranks * self.grad_accum):
            return (
                f"a batch of {self.batch_size} rows does not divide into {self.ranks} ranks x {self.grad_accum} "
                f"micro-batches; set batch_size to a multiple of {self.ranks * self.grad_accum}"
            )
        return None
