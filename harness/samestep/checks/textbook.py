"""The run of the textbook implementation, which is independent of every trainer."""

from __future__ import annotations

import dataclasses

from samestep.checks.run import Evidence, FinishedRun, NotApplicable

NAME = "the textbook implementation"
_TRAINERS = ("causal_lm", "sft", "dpo")
#: Prefixes of the `trainer_args` that it follows, or that leave the loss and its gradient as they are.
_SUPPORTED_ARGUMENTS = (
    *("learning_rate", "max_grad_norm", "beta", "average_tokens_across_devices", "precompute_ref"),
    *("pad_to_multiple_of", "gradient_checkpointing", "activation_checkpointing"),
    *("dataloader_", "ddp_", "logging_", "run_name"),
)
#: Prefixes of the `trainer_args` that change only the update, which is then not compared.
OPTIMIZER_ARGUMENTS = ("optim", "adam_", "weight_decay", "lr_scheduler", "warmup_")


def require_known_loss(run: FinishedRun) -> None:
    job = run.job
    if job.trainer not in _TRAINERS:
        raise NotApplicable(f"it knows the losses of {', '.join(_TRAINERS)}")
    if job.quantization != "none":
        raise NotApplicable("trainers cast the parts of a quantized model in ways that no textbook defines")
    has_router_loss = any(step.router_loss for step in run.traces[0].steps)
    if job.data not in ("rows", "stream") or job.layout.mesh.context > 1 or has_router_loss:
        raise NotApplicable("it follows neither masked turns, images, rows that are split, nor a router's loss")
    if unknown := [
        name for name in job.trainer_args if not name.startswith(_SUPPORTED_ARGUMENTS + OPTIMIZER_ARGUMENTS)
    ]:
        raise NotApplicable(f"it does not follow {unknown[0]} of trainer_args")


def first_step(evidence: Evidence, run: FinishedRun) -> FinishedRun:
    """One step on the rows that `run` began with."""
    require_known_loss(run)
    plain = dataclasses.replace(run.job, layout=dataclasses.replace(run.job.layout, user_config=None)).in_one_process()
    task_input = {"rows": run.rows(1), "clip_norm": run.traces[0].clip_norm}
    job = plain.with_settings(precision="fp32", attention="auto")
    return evidence.run_of(dataclasses.replace(job, task="oracle", task_input=task_input))
