"""From a case's settings to the job that ranks run, and the libraries that it needs."""

from __future__ import annotations

from dataclasses import fields, replace

from samestep.records.job import Job
from samestep.scenario.settings import Settings


def job_for(settings: Settings, devices: str, *, shares_gpu: bool = False) -> Job:
    names = {field.name for field in fields(Job)} & {*Settings.model_fields, "ranks"}
    job = Job(**{name: getattr(settings, name) for name in names}, devices=devices, shares_gpu=shares_gpu)
    config = settings.user_config
    if config is None:
        return job
    # The reference has to clip as the file does.
    clipping = {"max_grad_norm": config.max_grad_norm} if config.max_grad_norm else {}
    return replace(
        job,
        parallelism=config.mode.wrapper if config.mode.distributed else "single",
        user_config=config.section or None,
        zero3_init=config.zero3_init,
        trainer_args=clipping | job.trainer_args,
    )


def optional_libraries(settings: Settings, launcher: str) -> list[str]:
    needed = {
        "deepspeed": settings.mode.zero_stage is not None or launcher == "deepspeed",
        "bitsandbytes": settings.quantization != "none",
    }
    return [name for name, is_needed in needed.items() if is_needed]


def required_libraries(settings: Settings, launcher: str) -> list[str]:
    return [
        *("torch", "transformers", "accelerate", "datasets"),
        *(["trl"] if settings.trainer != "causal_lm" and ":" not in settings.trainer else []),
        *(["peft"] if settings.adapter != "none" else []),
        *optional_libraries(settings, launcher),
    ]
