"""TRL's direct preference optimization."""

from __future__ import annotations

from typing import Any

from samestep.recipes.support.run import Run
from samestep.worker.compat import construct, transformers_api, trl_api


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
    is_mean_over_pairs = trl_api.is_mean_over_pairs(arguments, own)
    run.equals("full_batch" if is_mean_over_pairs and run.job.has_whole_micro_batches else "micro_batches")
    return construct(trainer_class, parts, transformers_api.TRAINER_RENAMES)
