"""TRL's odds ratio preference optimization."""

from __future__ import annotations

from typing import Any

from samestep.recipes.support.run import Run
from samestep.worker.compat import construct, transformers_api, trl_api


def build(run: Run) -> Any:
    trainer_class, config_class = trl_api.trainer_classes("ORPO")
    parts = {
        "args": run.arguments(config_class, remove_unused_columns=False),
        "model": run.policy_argument(),
        "train_dataset": run.dataset("preference"),
        **run.evaluation("preference"),
        "processing_class": run.tokenizer,
        "peft_config": run.peft_config(),
    }
    # ORPO's likelihood term is a mean over each micro-batch's tokens.
    run.equals("micro_batches")
    return construct(trainer_class, parts, transformers_api.TRAINER_RENAMES)
