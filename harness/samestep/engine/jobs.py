"""Turning a case into the job that its processes run, and into the libraries that they need."""

from __future__ import annotations

from dataclasses import replace

from samestep.launch.capacity import memory_bytes
from samestep.records.job import BuiltInTrainer, Command, Job, UserFunction
from samestep.records.layout import Layout, Mesh
from samestep.records.timeline import Rehearsal
from samestep.scenario.case import Case
from samestep.scenario.settings import ABOUT
from samestep.scenario.sizes import bytes_in
from samestep.scenario.vocabulary import FIRST_STEPS_CHECKS

#: The settings that go into a job's workload or layout. Every other one that ranks may read is passed on by name.
_OWN_PLACE = ("trainer", "parallelism", "gpus", "nodes", "first_gpu", "choose_gpus_by")


def job_for(case: Case, devices: str, *, shares_gpu: bool = False) -> Job:
    settings = case.settings
    memory = bytes_in(settings.gpu_memory) if settings.gpu_memory else None
    for_command = Layout(devices, settings.gpus, Mesh(settings.gpus), gpu_memory=memory)
    if case.unaltered:
        return Job(case.unaltered, for_command, task="exec")
    if settings.command:
        folder, hosts = str(case.folder.resolve()), settings.allow_host
        command = Command(settings.command, folder, settings.env, full_size=settings.full_size, allowed_hosts=hosts)
        command = replace(command, rehearsal=Rehearsal(goes_on=bool({*settings.checks} - {*FIRST_STEPS_CHECKS})))
        # Training needs several times the bytes of its parameters, on every rank.
        limit = {"memory_bytes": memory_bytes() // (4 * settings.gpus)}
        return Job(command, for_command, {"steps": settings.steps}, "check", limit)
    file, _, name = settings.trainer.rpartition(":")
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
    values = {key: getattr(settings, key) for key in ABOUT if ABOUT[key].reaches_ranks and key not in _OWN_PLACE}
    if config := settings.user_config:
        parallelism = config.mode.wrapper if config.mode.distributed else "single"
        own = {"user_config": config.section or None, "mesh_options": config.mesh_options}
        layout = replace(layout, parallelism=parallelism, zero3_init=config.zero3_init, **own)  # type: ignore[arg-type]
        values["trainer_args"] = config.trainer_args | settings.trainer_args
    values["padded_rows"] = settings.padded_rows
    values["evaluation_factor"] = 1
    # Context parallelism needs a fused attention kernel. The one for fp32 takes no heads that share their keys, and
    # pads its sums to 32 positions, which torch's ring can merge only if each piece of a row is a multiple of that.
    is_ring_in_fp32 = bool(settings.mode.fsdp_version) and settings.mesh.context > 1 and settings.precision == "fp32"
    values["shares_keys"] = not is_ring_in_fp32
    values["row_stretch"], values["piece_length"] = (6, 32) if is_ring_in_fp32 else (1, 1)
    # DeepSpeed would clip by itself in a loop that never does, and so differ from that loop's reference.
    # A user's file that says nothing of clipping stays so, and then the reference keeps its own default too.
    is_left_to_deepspeed = config is not None and "gradient_clipping" not in config.section
    values["clips"] = settings.mode.zero_stage is None or is_left_to_deepspeed or not (file or name == "ppo")
    return Job(UserFunction(file, name) if file else BuiltInTrainer(name), layout, values)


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
