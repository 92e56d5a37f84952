"""From a case's settings to the job that ranks run, and from a job to its reference."""

from __future__ import annotations

from dataclasses import fields, replace

from samestep.records.job import Job
from samestep.records.trace import Reference
from samestep.scenario.settings import Settings


def job_for(settings: Settings, devices: str) -> Job:
    shared = {field.name: getattr(settings, field.name) for field in fields(Job) if field.name != "devices"}
    return Job(**shared, devices=devices)


def reference_job(job: Job, reference: Reference) -> Job:
    if reference == "same_ranks" and job.ranks > 1:
        return replace(job, parallelism="ddp")
    grad_accum = 1 if reference == "full_batch" else job.grad_accum * job.ranks
    return replace(job, parallelism="single", gpus=1, first_gpu=0, ranks=1, grad_accum=grad_accum)


def optional_libraries(settings: Settings, launcher: str) -> list[str]:
    needed = {
        "deepspeed": bool(settings.mode.zero_stage) or launcher == "deepspeed",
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
