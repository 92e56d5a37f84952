"""The names that settings can take. Light to import: the pytest plugin registers them as markers."""

from __future__ import annotations

from samestep.records.script import BUILT_IN_TRAINERS

TRAINERS = BUILT_IN_TRAINERS
QUANTIZATIONS = ("none", "int8", "nf4", "fp4")
ADAPTERS = ("none", "lora", "dora")
ATTENTIONS = ("auto", "sdpa", "eager", "flash_attention_2", "flex_attention")
DATA = ("rows", "stream", "chat", "images", "some-images")
PRECISIONS = ("fp32", "bf16", "fp16")
MODELS = ("llama", "qwen2", "gpt2", "gemma")
REF_MODELS = ("auto", "separate", "implicit")
GPU_CHOICES = ("visible_devices", "index")
#: Each check is the module of that name in `checks`.
DEFAULT_CHECKS = ("placement", "engagement", "parity", "collectives", "data", "metrics", "rollouts")
#: These default checks are about something that most workloads never do.
OCCASIONAL_CHECKS = ("rollouts",)
COMMAND_CHECKS = (*DEFAULT_CHECKS, "files", "export", "resume")
#: These checks of a command need only its first steps.
FIRST_STEPS_CHECKS = ("parity", "engagement", "memory", "traffic", "fit")
#: These checks are also on by default where two stacks are compared.
USAGE_CHECKS = ("memory", "traffic")
CHECKS = (*DEFAULT_CHECKS, "oracle", "files", "export", "resume", *USAGE_CHECKS, "fit")
GENERATIONS = ("transformers", "vllm", "vllm-server")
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
