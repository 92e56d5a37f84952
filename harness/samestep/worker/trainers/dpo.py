"""TRL's direct preference optimization."""

from __future__ import annotations

from typing import Any

from samestep.worker.compat import construct, transformers_api, trl_api
from samestep.worker.run import Run


def build(run: Run) -> Any:
    trainer_class, config_class = trl_api.trainer_classes("DPO")
    own = trl_api.constructor_arguments(trainer_class, config_class, run.job.trainer_args)
    arguments = run.arguments(config_class, without=own, remove_unused_columns=False)
    parts = {
        **own,
        "args": arguments,
        "model": run.policy_argument(),
        "ref_model": run.reference_model(),
        "train_dataset": run.dataset("preference"),
        **run.evaluation("preference"),
        "processing_class": run.tokenizer,
        "peft_config": run.peft_config(),
    }
    # The standard loss is a mean over pairs. Others mix in means over tokens, or compare pairs within a micro-batch.
    loss_type = getattr(arguments, "loss_type", own.get("loss_type", "sigmoid"))
    is_mean_over_pairs = loss_type in ("sigmoid", ["sigmoid"]) and not getattr(arguments, "rpo_alpha", None)
    run.equals("full_batch" if is_mean_over_pairs and run.job.has_whole_micro_batches else "micro_batches")
    return construct(run.with_momentum(trainer_class), parts, transformers_api.TRAINER_RENAMES)
