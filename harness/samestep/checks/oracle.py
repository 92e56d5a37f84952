"""`oracle`: the first step against a textbook implementation. It catches what is equally wrong in every mode."""

from __future__ import annotations

import dataclasses

from samestep.checks.bounds import bounds_for
from samestep.checks.differences import beyond_bounds, different_start, not_training
from samestep.checks.gaps import step_gaps
from samestep.checks.run import Evidence, NotApplicable
from samestep.records.finding import Finding

_TRAINERS = ("causal_lm", "sft", "dpo")
#: Prefixes of the `trainer_args` that the oracle follows, or that leave the loss and its gradient as they are.
_SUPPORTED_ARGUMENTS = (
    *(
        "learning_rate",
        "max_grad_norm",
        "beta",
        "average_tokens_across_devices",
        "precompute_ref",
        "pad_to_multiple_of",
    ),
    *("gradient_checkpointing", "activation_checkpointing", "dataloader_", "ddp_", "logging_", "run_name"),
)
#: Prefixes of the `trainer_args` that change only the update, which is then not compared.
_OPTIMIZER_ARGUMENTS = ("optim", "adam_", "weight_decay", "lr_scheduler", "warmup_")
_NAME = "the textbook implementation"


def check(evidence: Evidence) -> list[Finding]:
    run, job = evidence.run, evidence.run.job
    if job.trainer not in _TRAINERS:
        raise NotApplicable(f"it knows the losses of {', '.join(_TRAINERS)}")
    if job.quantization != "none":
        raise NotApplicable("trainers cast the parts of a quantized model in ways that no textbook defines")
    if (
        job.data not in ("rows", "stream")
        or job.layout.mesh.context > 1
        or any(s.router_loss for s in run.traces[0].steps)
    ):
        raise NotApplicable("it follows neither masked turns, images, rows that are split, nor a router's loss")
    if unknown := [
        name for name in job.trainer_args if not name.startswith(_SUPPORTED_ARGUMENTS + _OPTIMIZER_ARGUMENTS)
    ]:
        raise NotApplicable(f"it does not follow {unknown[0]} of trainer_args")
    if run.traces[0].reference != "full_batch":
        run = evidence.run_of(job.in_one_process())  # a mean of means differs from the full mean
    if fault := run.failure or next(not_training(run), None):
        return [dataclasses.replace(fault, check="oracle")]
    task = dataclasses.replace(
        dataclasses.replace(job, layout=dataclasses.replace(job.layout, user_config=None))
        .in_one_process()
        .with_settings(precision="fp32", attention="auto"),
        task="oracle",
        task_input={"rows": run.rows(1), "clip_norm": run.traces[0].clip_norm},
    )
    textbook = evidence.run_of(task)
    if textbook.failure:
        return [
            dataclasses.replace(textbook.failure, check="oracle", message=f"in {_NAME}: {textbook.failure.message}")
        ]
    if start := different_start(run, textbook, _NAME):
        return [dataclasses.replace(start, check="oracle")]
    has_own_optimizer = job.deepspeed_optimization or any(n.startswith(_OPTIMIZER_ARGUMENTS) for n in job.trainer_args)
    gaps = (g for g in step_gaps(run, textbook, 1, bounds_for(job)) if not (has_own_optimizer and g.parameter))
    return [dataclasses.replace(finding, check="oracle") for finding in beyond_bounds(gaps, f"in {_NAME}", job)]
