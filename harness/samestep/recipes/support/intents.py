"""Telling the observer what a script's config asks for."""

from __future__ import annotations

from samestep.records.recording import Recording
from samestep.records.script import Training

_TEXTBOOK_TRAINERS = ("causal_lm", "sft", "dpo")
#: Prefixes of the `trainer_args` that the textbook follows, or that leave the loss and its gradient as they are.
_TEXTBOOK_ARGUMENTS = (
    *("learning_rate", "max_grad_norm", "beta", "average_tokens_across_devices", "precompute_ref"),
    *("pad_to_multiple_of", "gradient_checkpointing", "activation_checkpointing"),
    *("dataloader_", "ddp_", "logging_", "run_name", "optim", "adam_", "weight_decay", "lr_scheduler", "warmup_"),
)


def declare(job: Training, recording: Recording, local_rank: int) -> None:
    layout, intent = job.layout, recording.intent
    recording.framework, recording.accumulation = "config", job.grad_accum
    homes = layout.used_indices if layout.world_size == 1 else [local_rank]
    intent.layout, intent.wrapper, intent.devices = layout, layout.mode.wrapper, [f"cuda:{index}" for index in homes]
    intent.precision, intent.quantization, intent.adapter = job.precision, job.quantization, job.adapter
    intent.attention = None if job.attention == "auto" else job.attention
    intent.steps_per_epoch = job.steps_per_epoch or job.steps
    intent.steps = min(job.steps, intent.steps_per_epoch)  # a loop may go over its rows only once
    intent.padding = (job.padded_rows or 0) - (job.rows or 0)
    # NEFTune draws noise for each micro-batch, so no one run equals it.
    intent.reference = None if job.trainer_args.get("neftune_noise_alpha") else "full_batch"
    intent.is_exact, intent.why_no_textbook = True, _why_no_textbook(job)


def _why_no_textbook(job: Training) -> str | None:
    if job.trainer not in _TEXTBOOK_TRAINERS:
        return f"it knows the losses of {', '.join(_TEXTBOOK_TRAINERS)}"
    if job.quantization != "none":
        return "trainers cast the parts of a quantized model in ways that no textbook defines"
    if job.data not in ("rows", "stream") or job.layout.mesh.context > 1:
        return "it follows neither masked turns, nor images, nor rows that are split"
    unknown = [name for name in job.trainer_args if not name.startswith(_TEXTBOOK_ARGUMENTS)]
    return f"it does not follow {unknown[0]} of trainer_args" if unknown else None
