"""The names that settings can take. Light to import: the pytest plugin registers them as markers."""

from __future__ import annotations

from dataclasses import dataclass

#: Each trainer, with the files that may hold it in a stack's TRL. The plain Trainer needs none.
TRAINERS: dict[str, tuple[str, ...]] = {
    "sft": ("trainer/sft_trainer.py",),
    "dpo": ("trainer/dpo_trainer.py",),
    "ppo": ("trainer/ppo_trainer.py", "experimental/ppo/ppo_trainer.py"),
    "grpo": ("trainer/grpo_trainer.py",),
    "rloo": ("trainer/rloo_trainer.py",),
    "kto": ("trainer/kto_trainer.py", "experimental/kto/kto_trainer.py"),
    "orpo": ("trainer/orpo_trainer.py", "experimental/orpo/orpo_trainer.py"),
    "reward": ("trainer/reward_trainer.py",),
    "causal_lm": (),
}
QUANTIZATIONS = ("none", "int8", "nf4", "fp4")
ADAPTERS = ("none", "lora")
PRECISIONS = ("fp32", "bf16", "fp16")
MODELS = ("llama", "qwen2", "gpt2", "gemma")
REF_MODELS = ("auto", "separate", "implicit")
GPU_CHOICES = ("visible_devices", "index")
DEFAULT_CHECKS = ("placement", "engagement", "parity", "collectives")
CHECKS = (*DEFAULT_CHECKS, "oracle", "resume", "export")
LOADERS = ("instance", "path")
COVERAGES = ("full", "pairwise")
LAUNCHERS = ("warm", "accelerate", "torchrun", "deepspeed")
DEVICES = ("auto", "virtual", "cuda")
SUFFIXES = (".yaml", ".yml")

#: Other spellings that people use, in lower case and without separators.
SYNONYMS = {
    "4bit": "nf4",
    "8bit": "int8",
    "float32": "fp32",
    "bfloat16": "bf16",
    "float16": "fp16",
    "deepspeedzero1": "zero1",
    "deepspeedzero2": "zero2",
    "deepspeedzero3": "zero3",
}


@dataclass(frozen=True)
class Mode:
    """What a `parallelism` value asks of a run."""

    #: What wraps the model, as `Engagement.wrapper` names it. Every wrapper runs one rank per GPU.
    wrapper: str
    shards_parameters: bool = False
    shards_optimizer: bool = False
    offloads_parameters: bool = False
    offloads_optimizer: bool = False
    #: One process spreads the layers over the GPUs.
    splits_layers: bool = False

    @property
    def distributed(self) -> bool:
        return self.wrapper != "none"

    @property
    def zero_stage(self) -> int | None:
        return int(self.wrapper[-1]) if self.wrapper.startswith("zero") else None

    @property
    def fsdp_version(self) -> int | None:
        return int(self.wrapper[-1]) if self.wrapper.startswith("fsdp") else None


MODES = {
    "single": Mode("none"),
    "ddp": Mode("ddp"),
    "fsdp1": Mode("fsdp1", shards_parameters=True, shards_optimizer=True),
    "fsdp2": Mode("fsdp2", shards_parameters=True, shards_optimizer=True),
    "zero1": Mode("zero1", shards_optimizer=True),
    "zero2": Mode("zero2", shards_optimizer=True),
    "zero3": Mode("zero3", shards_parameters=True, shards_optimizer=True),
    "zero2-offload": Mode("zero2", shards_optimizer=True, offloads_optimizer=True),
    "zero3-offload": Mode("zero3", True, True, offloads_parameters=True, offloads_optimizer=True),
    "fsdp2-offload": Mode("fsdp2", True, True, offloads_parameters=True, offloads_optimizer=True),
    "device_map": Mode("none", splits_layers=True),
}
