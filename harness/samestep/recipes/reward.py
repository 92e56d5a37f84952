"""TRL's reward modelling."""

from __future__ import annotations

from typing import Any

from samestep.recipes.support.run import Run
from samestep.worker.compat import construct, transformers_api, trl_api


def build(run: Run) -> Any:
    trainer_class, config_class = trl_api.trainer_classes("Reward")
    pairs = run.dataset("pairs")
    if not trl_api.tokenizes_pairs(trainer_class):
        pairs = pairs.map(
            lambda pair: {f"{key}_{side}": ids for side in pair for key, ids in run.tokenizer(pair[side]).items()}
        )
    parts = {
        "args": run.arguments(config_class, remove_unused_columns=False),
        "model": run.policy_argument(scorer=True),
        "train_dataset": pairs,
        **run.evaluation("pairs"),
        "processing_class": run.tokenizer,
        "peft_config": run.peft_config("SEQ_CLS"),
    }
    run.equals("full_batch" if run.job.has_whole_micro_batches else "micro_batches")
    return construct(trainer_class, parts, transformers_api.TRAINER_RENAMES)
