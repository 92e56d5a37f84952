"""How the values in a scenario file are validated, and brought into one spelling."""

from __future__ import annotations

import datetime
import os
import re
import shlex
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

from samestep.host.paths import typed_path
from samestep.records.hosts import split_port
from samestep.records.layout import MODES
from samestep.scenario import user_config, vocabulary
from samestep.scenario.document import WrittenFloat
from samestep.scenario.names import known_name, nearest_name, unknown_name
from samestep.scenario.requirements import normalize_requirement
from samestep.scenario.user_config import read_user_config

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


def one_value(value: Any) -> Any:
    if isinstance(value, list):
        raise ValueError("takes one value here; a list of values belongs under `matrix`")
    if value is None:
        raise ValueError("has no value")
    return value


def one_of(what: str, names: Collection[str]) -> Callable[[Any], str]:
    def choose(value: Any) -> str:
        name = known_name(str(one_value(value)), names)
        if name is None:
            raise ValueError(unknown_name(what, value, names))
        return name

    return choose


def _folder(info: ValidationInfo) -> Path:
    """Where relative paths start: beside the scenario file."""
    return Path(info.context["folder"]) if info.context else Path.cwd()


def as_trainer(value: Any, info: ValidationInfo) -> str:
    if not isinstance(value, str) or ".py" not in value:
        return one_of("trainer", vocabulary.TRAINERS)(value)
    file, _, function = value.rpartition(":")
    if not file.endswith(".py") or not function.isidentifier():
        raise ValueError(f"a trainer of your own is written path.py:function, not {value!r}")
    path = (_folder(info) / typed_path(file)).resolve()
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    return f"{path}:{function}"


def as_parallelism(value: Any, info: ValidationInfo) -> str:
    if not isinstance(value, str) or not value.lower().endswith(user_config.SUFFIXES):
        return one_of("parallelism", MODES)(value)
    path = (_folder(info) / typed_path(value)).resolve()
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    read_user_config(str(path))  # its faults are reported now, with its own lines
    return str(path)


def as_model(value: Any, info: ValidationInfo) -> str:
    if not isinstance(value, str) or known_name(value, vocabulary.MODELS):
        return one_of("model", vocabulary.MODELS)(value)
    folder = (_folder(info) / typed_path(value)).resolve()
    if (folder / "config.json").is_file():
        return str(folder)
    if folder.exists() or value.startswith((".", "/", "~")):
        raise ValueError(f"there is no config.json in {folder}")
    if value.count("/") == 1:
        return value
    # Real architectures add to the built-in names, as gemma3 does. One that only lacks letters is a slip.
    if (nearest := nearest_name(value, vocabulary.MODELS, 0.8)) and not Counter(value.lower()) - Counter(nearest):
        raise ValueError(f"unknown model {value!r}; did you mean {nearest!r}?")
    if re.fullmatch(r"[\w-]+(\.\d+)?", value):
        return value.lower()  # only the stack knows its architectures
    raise ValueError(f"expected a model_type such as qwen3_moe, a folder, or a hub id as owner/name, not {value!r}")


def as_number(value: Any) -> Any:
    if isinstance(one_value(value), bool):
        raise ValueError(f"must be a number, not {str(value).lower()}")
    return value


def trainer_arguments(value: Any) -> Any:
    if isinstance(one_value(value), dict):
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


def _host(value: Any) -> str:
    split_port(text := str(as_text(value)))
    return text


def as_pairs(value: Any) -> Any:
    return [f"{name}={text}" for name, text in value.items()] if isinstance(value, dict) else as_list(value)


def _mapped_path(value: Any, info: ValidationInfo) -> str:
    path, _, local = str(as_text(value)).partition("=")
    if not path or not local:
        raise ValueError(f"expected PATH=LOCAL, such as /mnt/data=./sample, not {value!r}")
    path, found = os.path.normpath(typed_path(path)), (_folder(info) / typed_path(local)).resolve()
    if not found.exists():
        raise ValueError(f"{found}, which is to be found at {path}, does not exist")
    if Path(path).parts[:2] in (("/",), ("/", "proc"), ("/", "sys")) or _folder(info).resolve().is_relative_to(
        _folder(info).resolve() / path
    ):
        raise ValueError(f"{path} cannot be replaced, since the command runs in it")
    return f"{path}={found}"


MappedPath = Annotated[str, BeforeValidator(_mapped_path)]
Host = Annotated[str, BeforeValidator(_host)]
Requirements = Annotated[tuple[Annotated[str, BeforeValidator(_requirement)], ...], BeforeValidator(_requirements)]
Count = Annotated[int, Field(ge=1), BeforeValidator(as_number)]
CheckName = Annotated[str, BeforeValidator(one_of("check", vocabulary.CHECKS))]


class StackSetting(Section):
    """The packages under test, and the day as of which all others are resolved."""

    packages: Requirements = ()
    as_of: Annotated[datetime.date | None, BeforeValidator(_date)] = None


def _word(value: Any) -> str:
    """YAML reads some words of a command as numbers, as true or false, or as a mapping where `{gpus}` is not quoted."""
    if value == {"gpus": None}:
        return "{gpus}"
    word = str(value).lower() if isinstance(value, bool) else as_text(value)
    if not isinstance(word, str | int | float | Path | datetime.date) or "\0" in str(word):
        raise ValueError(f"expected a word, not {value!r}; put it in quotes")
    return str(word)


def as_words(value: Any) -> tuple[str, ...] | None:
    """A command as a list of words, or as one line that is split as a shell would. No shell runs it."""
    if value is None:
        return None
    words = tuple(shlex.split(value) if isinstance(value, str) else map(_word, as_list(value)))
    if not words:
        raise ValueError("needs at least the name of a program")
    return words


def as_variables(value: Any) -> Any:
    if not isinstance(one_value(value), dict):
        return value
    for name in value:
        if not re.fullmatch(r"[^=\0]+", str(name)):
            raise KeyProblem(name, f"{name!r} cannot be the name of a variable")
    return {str(name): _word(text) for name, text in value.items()}
