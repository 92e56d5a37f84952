"""The settings of a case. Each is declared here once, with its validation, its description and its part of an id."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, JsonValue

from samestep import credentials
from samestep.records.layout import MODES, Mesh, Mode
from samestep.scenario import sizes, values, vocabulary
from samestep.scenario.requirements import requirement_label
from samestep.scenario.user_config import UserConfig, read_user_config
from samestep.scenario.values import CheckName, Count, Section, StackSetting

MAX_RANKS = 16
_MAX_BATCH = 1024
_MAX_ROWS = 100_000
_MAX_STEPS = 1000
#: A command imports its libraries and prepares its data within its time, unlike a trainer.
_COMMAND_SECONDS = 1800.0
#: The settings that only a command takes, and those that every workload does.
_FOR_COMMANDS = ("command", "env", "full_size", "gpu_memory", "allow_host", "map", "reference", "resume")
#: The settings of a command that are options of the same name too.
COMMAND_OPTIONS = (
    "gpus",
    "steps",
    "full_size",
    "timeout",
    "gpu_memory",
    "checks",
    "allow_host",
    "map",
    "reference",
    "resume",
)
#: The built-in trainers whose loss is that of the next token.
_NEXT_TOKEN = ("causal_lm", "sft")
_SHARED = ("gpus", "steps", "timeout", "checks", "stack")


class InId(enum.IntEnum):
    """When a setting that differs from its default is part of a case's id. Lower values come first in the id."""

    ALWAYS = 0
    FIRST_IF_VARYING = 1
    IF_VARYING = 2


@dataclass(frozen=True)
class About:
    """What editors and ids need to know of a setting."""

    description: str
    #: The setting's part of an id: a format for its value, or a function of all the settings.
    label: str | Callable[[Settings], str] = ""
    in_id: InId = InId.ALWAYS
    #: The names that it takes, and a pattern for any other text that it takes.
    names: Collection[str] = ()
    pattern: str | None = None


def _setting(default: Any, *about: Any, **further: Any) -> Any:
    """A field with its default and, from the other arguments, its `About`."""
    field = Field(default)
    field.metadata.append(About(*about, **further))
    return field


def _choice(what: str, names: Collection[str], default: str, description: str, label: Any = "{}") -> Any:
    """A setting that takes one of `names`."""
    field = _setting(default, description, label, names=names)
    field.metadata.append(BeforeValidator(values.one_of(what, names)))
    return field


def _pairs(mapping: Mapping[str, object]) -> str:
    return "+".join(f"{key}_{value}" for key, value in mapping.items())


def _stack_label(settings: Settings) -> str:
    stack = settings.stack
    return "+".join([*map(requirement_label, stack.packages), *([str(stack.as_of)] if stack.as_of else [])])


def _gpus_label(settings: Settings) -> str:
    is_usual = not settings.uses_several_gpus or settings.gpus == settings.mode.default_gpus
    return "" if is_usual else f"gpus{settings.gpus}"


_VARYING = InId.IF_VARYING
_Steps = Annotated[Count, Field(le=_MAX_STEPS)]
_Ranks = Annotated[Count, Field(le=MAX_RANKS)]
_NUMBER = BeforeValidator(values.as_number)


class Settings(Section):
    """One point of a matrix. The order of the fields is the order of a matrix's axes."""

    trainer: Annotated[str, BeforeValidator(values.as_trainer)] = _setting(
        "sft", "A built-in trainer, or path.py:function.", names=vocabulary.TRAINERS, pattern=r"\.py:\w+$"
    )
    parallelism: Annotated[str, BeforeValidator(values.as_parallelism)] = _setting(
        "single", "A mode, or an accelerate or DeepSpeed config file.", names=MODES, pattern=r"\.(json|ya?ml)$"
    )
    quantization: str = _choice(
        "quantization", vocabulary.QUANTIZATIONS, "none", "Quantization with bitsandbytes. It implies adapter: lora."
    )
    adapter: str = _choice(
        "adapter",
        vocabulary.ADAPTERS,
        "none",
        "LoRA or DoRA of rank 4, on every linear layer but the head.",
        lambda settings: "" if settings.adapter == "lora" and settings.quantization != "none" else settings.adapter,
    )
    precision: str = _choice("precision", vocabulary.PRECISIONS, "fp32", "The type that layers compute in.")
    model: Annotated[str, BeforeValidator(values.as_model)] = _setting(
        "llama",
        "Any model_type that the stack knows, or a folder or hub id whose config is shrunk.",
        lambda settings: settings.model.rpartition("/")[2],
        names=vocabulary.MODELS,
        pattern=r"/|^[\w-]+$",
    )
    layers: Annotated[Count, Field(le=64)] = _setting(2, "The number of the tiny model's layers.", "layers{}", _VARYING)
    width: Annotated[Count, Field(le=1024, multiple_of=32)] = _setting(64, "The tiny model's hidden size.", "width{}")
    attention: str = _choice(
        "attention", vocabulary.ATTENTIONS, "auto", "The attention implementation. Flash attention implies bf16."
    )
    tie_embeddings: bool | None = _setting(
        None,
        "Whether the head shares its weight with the embeddings.",
        lambda settings: "tied" if settings.tie_embeddings else "untied",
    )
    load_by: str = _choice(
        "choice", vocabulary.LOADERS, "instance", "Whether the trainer is given a model or its path.", "by_{}"
    )
    ref_model: str = _choice(
        "ref_model", vocabulary.REF_MODELS, "auto", "Whether a separate reference model is passed.", "{}_ref"
    )
    generation: str = _choice(
        "generation", vocabulary.GENERATIONS, "transformers", "What GRPO and RLOO sample their completions with."
    )
    gpus: _Ranks = _setting(2, "The number of GPUs on one node.", _gpus_label)
    nodes: _Ranks = _setting(1, "The number of nodes, each of which is a torchrun agent.", "nodes{}")
    first_gpu: Annotated[int, Field(ge=0, lt=MAX_RANKS), _NUMBER] = _setting(
        0, "The number of GPUs to pass over.", "from{}"
    )
    choose_gpus_by: str = _choice(
        "choice", vocabulary.GPU_CHOICES, "visible_devices", "Whether the GPUs before first_gpu are hidden.", "by_{}"
    )
    grad_accum: Count = _setting(1, "The number of micro-batches in a step.", "accum{}")
    batch_size: Annotated[Count, Field(le=_MAX_BATCH)] = _setting(
        16, "The number of rows in a step, over all ranks and micro-batches.", "batch{}", InId.FIRST_IF_VARYING
    )
    steps: _Steps = _setting(3, "The number of optimizer steps.", "steps{}", _VARYING)
    steps_per_epoch: _Steps | None = _setting(None, "By default, the whole run is one epoch.", "epoch{}", _VARYING)
    data: str = _choice("data", vocabulary.DATA, "rows", "The form of the made-up training set.")
    epochs: Annotated[Count, Field(le=100)] | None = _setting(
        None, "Train for this many epochs instead of by steps.", "epochs{}"
    )
    rows: Annotated[Count, Field(le=_MAX_ROWS)] | None = _setting(
        None, "Train by epochs over this many rows, which need not fill the last batch.", "rows{}"
    )
    ragged_rows: bool = _setting(True, "Whether rows vary in length.", "even_rows", _VARYING)
    resume_at: _Steps = _setting(3, "The step after which the resume check stops and resumes.", "resume{}", _VARYING)
    seed: Annotated[int, Field(ge=0, lt=2**31), _NUMBER] = _setting(
        0, "The seed of the weights, the data and sampling.", "seed{}", _VARYING
    )
    timeout: Annotated[float, Field(gt=0, allow_inf_nan=False), _NUMBER] = _setting(
        300, "The seconds that each run may take.", "timeout{:g}", _VARYING
    )
    checks: Annotated[tuple[CheckName, ...], BeforeValidator(values.as_list)] = _setting(
        vocabulary.DEFAULT_CHECKS,
        "The checks to apply.",
        lambda settings: "+".join(settings.checks) or "unchecked",
        _VARYING,
    )
    trainer_args: Annotated[dict[str, JsonValue], BeforeValidator(values.trainer_arguments)] = _setting(
        {}, "Arguments for the trainer's config class.", lambda settings: _pairs(settings.trainer_args), _VARYING
    )
    params: Annotated[dict[str, JsonValue], BeforeValidator(values.one_value)] = _setting(
        {}, "Any values, for a trainer of your own.", lambda settings: _pairs(settings.params), _VARYING
    )
    stack: Annotated[StackSetting, BeforeValidator(values.one_value)] = _setting(
        StackSetting(),
        "The packages under test, and the day that the others are resolved as of.",
        _stack_label,
        _VARYING,
    )
    command: Annotated[tuple[str, ...] | None, BeforeValidator(values.as_words)] = _setting(
        None, "Your own training command, in place of a trainer. {gpus} in it is replaced."
    )
    env: Annotated[dict[str, str], BeforeValidator(values.as_variables)] = _setting(
        {}, "Variables for the command.", lambda settings: _pairs(settings.env), _VARYING
    )
    full_size: bool = _setting(False, "Whether a command's models keep their size.", "full_size")
    gpu_memory: Annotated[str | None, BeforeValidator(sizes.as_size)] = _setting(
        None, "The memory of each of a command's virtual GPUs, such as 8GiB.", "{}"
    )
    reference: Annotated[tuple[str, ...] | None, BeforeValidator(values.as_words)] = _setting(
        None,
        "The command for one GPU that yours should equal, if yours cannot run as one process.",
    )
    resume: Annotated[tuple[str, ...] | None, BeforeValidator(values.as_words)] = _setting(
        None, "The words that make a command resume. {checkpoint} is replaced by what it saved."
    )
    map: Annotated[tuple[values.MappedPath, ...], BeforeValidator(values.as_pairs)] = _setting(
        (), "Each is PATH=LOCAL: the command finds a local file or folder at a path of the cluster.", "mapped", _VARYING
    )
    allow_host: Annotated[tuple[values.Host, ...], BeforeValidator(values.as_list)] = _setting(
        (), "The hosts that a command may reach, each with or without a port.", "online", _VARYING
    )

    @property
    def names_its_checks(self) -> bool:
        return "checks" in self.model_fields_set

    @property
    def user_config(self) -> UserConfig | None:
        return None if self.parallelism in MODES else read_user_config(self.parallelism)

    @property
    def mode(self) -> Mode:
        config = self.user_config
        return config.mode if config else MODES[self.parallelism]

    @property
    def mesh(self) -> Mesh:
        return self.mode.mesh(self.gpus, self.nodes)

    @property
    def replicas(self) -> int:
        """The number of different micro-batches that are trained on at once."""
        return self.gpus if self.mode.wrapper == "data_parallel" else self.mesh.data_parallel_size

    @property
    def padded_rows(self) -> int | None:
        """The rows of an epoch, once the sampler has filled or dropped the last batch so that all ranks have one."""
        if not self.rows:
            return None
        # Under DeepSpeed's sequence parallelism, every rank reads a batch, and all of them then share each in turn.
        turns = self.mesh.context if self.mode.zero_stage is not None else 1
        at_once = max(self.batch_size // self.grad_accum, 1) * turns
        if self.trainer_args.get("dataloader_drop_last"):
            return self.rows // at_once * at_once
        return math.ceil(self.rows / at_once) * at_once if self.mesh.data_parallel_size * turns > 1 else self.rows

    @property
    def ranks(self) -> int:
        """The world size."""
        return self.mesh.world_size

    @property
    def uses_several_gpus(self) -> bool:
        return self.mode.wrapper != "none" or self.mode.splits_layers or self.command is not None

    def with_implications(self) -> Settings:
        """These settings with what follows from them, such as LoRA from quantization."""
        if self.command:
            credentials.learn(
                credentials.secrets_in([*self.command, *(self.reference or ()), *(self.resume or ())], self.env)
            )
            own: dict[str, Any] = {"checks": vocabulary.COMMAND_CHECKS, "timeout": _COMMAND_SECONDS}
            given = self.model_fields_set
            implied = vars(self) | {name: own[name] for name in own.keys() - given}
            if self.gpu_memory and "fit" not in implied["checks"]:
                implied["checks"] += ("fit",)
            return Settings.model_construct(given, **implied)
        from_file = self.user_config.implied if self.user_config else {}
        implied = {name: value for name, value in from_file.items() if name not in self.model_fields_set}
        if self.quantization != "none" and self.adapter == "none":
            implied["adapter"] = "lora"
        if self.attention == "flash_attention_2" and "precision" not in self.model_fields_set:
            implied.setdefault("precision", "bf16")
        if self.data.endswith("images") and "model" not in self.model_fields_set:
            implied["model"] = "llava"
        if "gpus" not in self.model_fields_set and self.mode.default_gpus > 2:
            implied["gpus"] = math.ceil(self.mode.default_gpus / self.nodes)
        if not self.uses_several_gpus:
            implied["gpus"] = 1
        if not self.mode.distributed and self.nodes > 1:
            implied["nodes"] = 1
        if "grad_accum" in implied and "batch_size" not in self.model_fields_set:
            micro_batches = self.model_copy(update=implied).replicas * implied["grad_accum"]
            if self.batch_size % micro_batches and 2 * micro_batches <= _MAX_BATCH:
                implied["batch_size"] = 2 * micro_batches
        settings = self.model_copy(update=implied) if implied else self
        return settings._by_epochs() if self.epochs or self.rows else settings

    def _by_epochs(self) -> Settings:
        whole = {"epochs": self.epochs or 1, "rows": self.rows or self.batch_size * self.steps}
        per_epoch = math.ceil((self.model_copy(update=whole).padded_rows or 0) / self.batch_size)
        return self.model_copy(update={**whole, "steps": whole["epochs"] * per_epoch, "steps_per_epoch": per_epoch})

    def why_misplaced(self) -> str | None:
        """Names a setting that this kind of workload would ignore."""
        for name in self.model_fields_set - set(_SHARED):
            if (name in _FOR_COMMANDS) != bool(self.command) and getattr(self, name) != Settings.model_fields[
                name
            ].default:
                return (
                    f"{name} does not apply to a command, which decides that itself"
                    if self.command
                    else f"{name} needs a command"
                )
        return None

    def why_impossible(self) -> str | None:
        if self.command:
            return None
        if self.ranks > MAX_RANKS:
            return f"{self.nodes} nodes of {self.gpus} GPUs are more than the limit of {MAX_RANKS} ranks"
        if self.gpus * self.nodes < 2 and self.uses_several_gpus:
            return f"{Path(self.parallelism).name} needs at least 2 GPUs"
        if self.first_gpu and self.choose_gpus_by == "index" and self.mode.distributed:
            return "each rank takes the GPU of its own number, so only visible_devices can choose others"
        if self.load_by == "path" and (
            self.trainer in ("ppo", "causal_lm") or self.quantization != "none" or self.mode.splits_layers
        ):
            return "only TRL's other trainers load a model by path, and then without quantization or a given device map"
        if self.batch_size % (self.replicas * self.grad_accum):
            return (
                f"a batch of {self.batch_size} rows does not divide into {self.replicas} ranks x {self.grad_accum} "
                f"micro-batches; set batch_size to a multiple of {self.replicas * self.grad_accum}"
            )
        if self.attention == "flash_attention_2" and self.precision == "fp32":
            return "flash attention computes in 16 bits; set precision to bf16 or fp16"
        return self._why_no_mesh() or self._why_no_data()

    def _why_no_mesh(self) -> str | None:
        name, mode, gpus = Path(self.parallelism).name, self.mode, self.gpus * self.nodes
        if mode.fixed_ranks > 1 and (gpus % mode.fixed_ranks or gpus < mode.default_gpus):
            return f"{name} needs a multiple of {mode.fixed_ranks} GPUs, and at least {mode.default_gpus}"
        if self.mesh.tensor > 1 and (self.quantization != "none" or self.load_by == "path"):
            return "tensor parallelism splits a model as it loads, so it needs an instance that is not quantized"
        if self.mesh.context > 1 and self.trainer in vocabulary.TRAINERS and self.trainer not in _NEXT_TOKEN:
            return f"only {' and '.join(_NEXT_TOKEN)} split their rows along the sequence"
        if self.mesh.context > 1 and (self.attention in ("eager", "flex_attention") or self.data.endswith("images")):
            return "a row that is split along the sequence can have neither images nor eager or flex attention"
        if self.mesh.context > 1 and mode.fsdp_version and self.attention == "flash_attention_2":
            return "torch's context parallelism works through sdpa alone"
        return None

    def _why_no_data(self) -> str | None:
        if self.data != "rows" and self.trainer in vocabulary.TRAINERS and self.trainer not in _NEXT_TOKEN:
            return f"only {' and '.join(_NEXT_TOKEN)} are given data other than rows"
        if self.generation != "transformers" and self.trainer in {*vocabulary.TRAINERS} - {"grpo", "rloo"}:
            return "only grpo and rloo generate with vLLM"
        if self.rows and (self.trainer in ("ppo", "grpo", "rloo") or self.trainer_args.get("packing")):
            return "a trainer that samples or packs decides the length of an epoch itself; set steps instead"
        if self.rows and not 1 <= self.steps <= _MAX_STEPS:
            return f"these epochs have {self.steps} steps, and a case has 1 to {_MAX_STEPS}"
        return None


#: What is known of each setting.
ABOUT = {
    name: item for name, field in Settings.model_fields.items() for item in field.metadata if isinstance(item, About)
}
if _undescribed := Settings.model_fields.keys() - ABOUT.keys():
    raise ImportError(f"the setting {min(_undescribed)} has no description; declare it with _setting")
#: The settings that decide whether a case is possible.
FEASIBILITY = ("parallelism", "gpus", "nodes", "first_gpu", "choose_gpus_by", "grad_accum", "batch_size")
#: The setting that each implied one follows from. An exclusion may name a value that is only implied.
IMPLYING = {"adapter": "quantization", **dict.fromkeys(("gpus", "nodes", "precision", "grad_accum"), "parallelism")}
