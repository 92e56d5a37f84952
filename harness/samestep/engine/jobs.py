"""Turning a case into the job that its processes run, and into the libraries that they need."""

from __future__ import annotations

from dataclasses import fields, replace

from samestep.launch.capacity import memory_bytes
from samestep.records.job import Command, Job
from samestep.records.layout import Layout, Mesh
from samestep.records.script import Script
from samestep.records.timeline import RESUMED_STEPS, Rehearsal
from samestep.scenario.case import Case
from samestep.scenario.settings import Settings
from samestep.scenario.sizes import bytes_in
from samestep.scenario.vocabulary import FIRST_STEPS_CHECKS

#: With epochs this long, the default `resume_at` lies inside the second, and the run goes on into the third.
_STEPS_PER_RESUMED_EPOCH = 2


def job_for(case: Case, devices: str, *, shares_gpu: bool = False) -> Job:
    settings = case.settings
    memory = bytes_in(settings.gpu_memory) if settings.gpu_memory else None
    layout = Layout(devices, settings.gpus, Mesh(settings.gpus), gpu_memory=memory)
    if case.unaltered:
        return Job(case.unaltered, layout)
    if not settings.command:
        short = Rehearsal(is_short=True, cuts=False)
        return Job(_script(settings), _layout(settings, devices, shares_gpu), settings.steps, rehearsal=short)
    command = Command(
        settings.command,
        str(case.folder.resolve()),
        settings.env,
        full_size=settings.full_size,
        # Training needs several times the bytes of its parameters, on every rank.
        parameter_bytes=memory_bytes() // (4 * settings.gpus),
        allowed_hosts=settings.allow_host,
        mapped=dict(entry.split("=", 1) for entry in settings.map),
    )
    goes_on = bool({*settings.checks} - {*FIRST_STEPS_CHECKS})
    job = Job(command, layout, settings.steps, rehearsal=Rehearsal(goes_on))
    return job.at_full_size() if settings.checks == ("fit",) else job


def _script(settings: Settings) -> Script:
    values = {each.name: getattr(settings, each.name) for each in fields(Script) if each.name in Settings.model_fields}
    if config := settings.user_config:
        values["trainer_args"] = config.trainer_args | settings.trainer_args
    if "resume" in settings.checks:
        steps, epoch = max(settings.steps, settings.resume_at + RESUMED_STEPS), settings.steps_per_epoch
        values |= {"steps": steps, "steps_per_epoch": epoch or _STEPS_PER_RESUMED_EPOCH, "epochs": None}
        values["saves_at"] = settings.resume_at
    is_ring = bool(settings.mode.fsdp_version) and settings.mesh.context > 1
    return Script(
        **values,
        micro_batch_size=settings.batch_size // (settings.replicas * settings.grad_accum),
        rows_per_step=settings.batch_size,
        padded_rows=settings.padded_rows,
        is_ring_in_fp32=is_ring and settings.precision == "fp32",
        exports="export" in settings.checks,
    )


def _layout(settings: Settings, devices: str, shares_gpu: bool) -> Layout:
    layout = Layout(
        devices,
        settings.gpus,
        settings.mesh,
        settings.parallelism,
        settings.mode,
        settings.nodes,
        settings.first_gpu,
        settings.choose_gpus_by,
        shares_gpu,
    )
    if not (config := settings.user_config):
        return layout
    return replace(
        layout,
        parallelism=config.mode.wrapper if config.mode.distributed else "single",
        user_config=config.section or None,
        mesh_options=config.mesh_options,
        zero3_init=config.zero3_init,
    )


def optional_libraries(case: Case, launcher: str) -> list[str]:
    """The libraries that a stack gets only for the cases that need them."""
    if words := case.unaltered.words if case.unaltered else case.settings.command:
        return ["deepspeed"] if any("deepspeed" in word for word in words) else []
    needed = {
        "deepspeed": case.settings.mode.zero_stage is not None or launcher == "deepspeed",
        "bitsandbytes": case.settings.quantization != "none",
    }
    return [name for name, is_needed in needed.items() if is_needed]


def required_libraries(case: Case, launcher: str) -> list[str]:
    """The libraries without which a case cannot start. Only a command itself knows what it needs."""
    if case.unaltered or case.settings.command:
        return []
    return [
        *("torch", "transformers", "accelerate", "datasets"),
        *(["trl"] if case.settings.trainer != "causal_lm" and ":" not in case.settings.trainer else []),
        *(["peft"] if case.settings.adapter != "none" else []),
        *optional_libraries(case, launcher),
    ]
