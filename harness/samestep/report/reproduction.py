"""A short script that shows a finding with the libraries alone."""

from __future__ import annotations

import json
import re
import shlex
import tempfile
from dataclasses import dataclass
from pathlib import Path

import jinja2
from packaging.version import Version

from samestep.engine.jobs import job_for
from samestep.engine.results import CaseResult
from samestep.launch.configs import write_configs
from samestep.records.finding import Finding, Kind
from samestep.records.job import RunFolder
from samestep.records.script import Training

#: What a script prints last, and only if it has shown the bug.
BUG_SHOWN = "The bug shows."
#: For each trainer that a script can build: its name in TRL, and the columns of its rows.
_TRAINERS = {
    "causal_lm": ("", ()),
    "sft": ("SFT", ("text",)),
    "dpo": ("DPO", ("prompt", "chosen", "rejected")),
    "orpo": ("ORPO", ("prompt", "chosen", "rejected")),
    "reward": ("Reward", ("chosen", "rejected")),
    "grpo": ("GRPO", ("prompt",)),
    "rloo": ("RLOO", ("prompt",)),
}
_STEPS_PER_EPOCH = 2
#: A finding this small may need rows of unequal length to show at all.
_UNEVEN_BATCHES = 0.1


class NoScript(Exception):
    """No script can be written for this finding. The message says why."""


@dataclass(frozen=True)
class Script:
    """The text of a script, and the number of GPUs that it needs. With 0, it runs on the CPU."""

    name: str
    text: str
    gpus: int


def script_for(result: CaseResult, finding: Finding) -> Script:
    settings = result.case.settings
    if settings.command:
        words = [word.replace("{gpus}", str(settings.gpus)) for word in settings.command]
        variables = [f"{name}={value}" for name, value in settings.env.items()]
        folder = shlex.quote(str(result.case.folder.resolve()))
        text = f"#!/bin/sh\ncd {folder}\nexec env {shlex.join([*variables, *words])}\n"
        return Script("reproduce.sh", text, settings.gpus)
    job = job_for(result.case, "virtual").training
    _require_supported(job, finding)
    is_silent = finding.stage is not None or finding.check == "data"
    kind = finding.check if is_silent and finding.check in ("resume", "oracle") else "parity" if is_silent else "error"
    steps = settings.resume_at + 2 if kind == "resume" else 1 if kind == "oracle" else settings.steps
    per_epoch = job.steps_per_epoch or (_STEPS_PER_EPOCH if kind == "resume" else steps)
    name, columns = _TRAINERS[job.trainer]
    samples = name in ("GRPO", "RLOO")
    needs_gpus = settings.uses_several_gpus or job.quantization != "none" or job.precision != "fp32"
    trainer_version = Version(result.packages["trl" if name else "transformers"])
    defaults = {"bf16": job.precision == "bf16", "fp16": job.precision == "fp16", "gradient_checkpointing": False}
    defaults = {key: value for key, value in defaults.items() if value or (name and key != "fp16")}
    sampling = {"num_generations": 2, "max_completion_length": 5} if samples else {}
    accelerate, deepspeed = _configs(job)
    ratio = finding.numbers.get("value", 0.0) / (finding.numbers.get("reference") or 1.0)
    text = _template().render(
        job=job,
        kind=kind,
        finding=finding,
        versions=", ".join(f"{lib} {result.packages[lib]}" for lib in _libraries(job) if lib in result.packages),
        name=name,
        columns=columns,
        samples=samples,
        # Rows of one length make a mean of means the mean over tokens, on any release.
        ragged=job.ragged_rows and (kind != "parity" or abs(ratio - 1) < _UNEVEN_BATCHES),
        steps=steps,
        resume_at=settings.resume_at,
        rows=job.rows or job.batch_size * per_epoch // (2 if samples else 1),
        arguments={**defaults, **sampling, **job.trainer_args},
        tokenizer_argument="processing_class"
        if trainer_version >= Version("0.12" if name else "4.46")
        else "tokenizer",
        quantity=_quantity(finding),
        device_maps=_device_maps(result) if job.layout.mode.splits_layers else {},
        accelerate=accelerate,
        deepspeed=deepspeed,
        gpus=job.gpus * needs_gpus,
        shown=BUG_SHOWN,
    )
    return Script("reproduce.py", text, job.gpus * needs_gpus)


def _require_supported(job: Training, finding: Finding) -> None:
    if not job.is_built_in:
        raise NoScript("the trainer is a function of your own, which the scenario runs")
    beyond = {
        f"the {job.trainer} trainer": job.trainer not in _TRAINERS,
        f"a finding of {finding.check}": finding.check in ("export", "engagement", "memory", "traffic"),
        "the textbook loss of this trainer": finding.check == "oracle" and job.trainer not in ("causal_lm", "sft"),
        f"data: {job.data}": job.data != "rows",
        "a model from a config of your own": "/" in job.model,
        "several nodes, or GPUs that are passed over": job.nodes > 1 or job.first_gpu > 0,
        "a split sequence or split layers": job.layout.mesh.context * job.layout.mesh.tensor > 1,
    }
    if what := next((what for what, applies in beyond.items() if applies), None):
        raise NoScript(f"samestep writes no script for {what}")


def _quantity(finding: Finding) -> str:
    """The key of a Trainer's log in which the finding shows. The script itself adds `rows`."""
    if finding.check == "metrics":
        return finding.kind
    by_stage = {"data": "rows", "schedule": "learning_rate", "loss": "loss", "backward": "grad_norm"}
    is_in_norm = finding.kind in (Kind.GRADIENT_NORM, Kind.GRADIENT, Kind.RANKS)
    return (
        "rows" if finding.check == "data" else "grad_norm" if is_in_norm else by_stage.get(finding.stage or "", "loss")
    )


def _device_maps(result: CaseResult) -> dict[str, dict[str, int]]:
    """The GPU of each module in the run, by model. An automatic map may put a tiny model on one GPU."""
    return {
        role: {name: int(device.removeprefix("cuda:")) for name, device in modules.items()}
        for role, modules in (result.modules[0] if result.modules else {}).items()
        if modules and all(re.fullmatch(r"cuda:\d+", device) for device in modules.values())
    }


def _libraries(job: Training) -> list[str]:
    optional = {
        "trl": job.trainer != "causal_lm",
        "peft": job.adapter != "none",
        "deepspeed": job.layout.mode.zero_stage,
    }
    return ["torch", "transformers", "accelerate", *(name for name, is_used in optional.items() if is_used)]


def _configs(job: Training) -> tuple[dict[str, object] | None, dict[str, object] | None]:
    """The accelerate config of several ranks, and DeepSpeed's, which the script gives to the Trainer itself."""
    if job.ranks == 1:
        return None, None
    with tempfile.TemporaryDirectory() as scratch:
        write_configs(job, folder := RunFolder(Path(scratch)))
        accelerate = json.loads(folder.accelerate_config.read_text(encoding="utf-8"))
        deepspeed = (
            json.loads(folder.deepspeed_config.read_text(encoding="utf-8"))
            if job.layout.mode.zero_stage is not None
            else None
        )
    if deepspeed:
        deepspeed = {
            key: value for key, value in deepspeed.items() if not isinstance(value, dict) or value.get("enabled", True)
        }
        accelerate["distributed_type"] = "MULTI_GPU"
    return {
        key: accelerate[key] for key in ("distributed_type", "num_processes", "fsdp_config") if key in accelerate
    }, deepspeed


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("samestep.report"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["python"] = repr  # users' values enter the script as literals, never as code
    return environment.get_template("reproduce.py.jinja")
