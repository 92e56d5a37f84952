"""TRL's Kahneman-Tversky optimization."""

from __future__ import annotations

from typing import Any

from samestep.recipes.support.run import Run
from samestep.worker.compat import construct, transformers_api, trl_api
from samestep.worker.refusals import Unsupported


def build(run: Run) -> Any:
    trainer_class, config_class = trl_api.trainer_classes("KTO")
    if run.job.micro_batch_size < 2:
        raise Unsupported("KTO estimates its KL term from mismatched rows, so a micro-batch needs at least two")
    parts = {
        "args": run.arguments(config_class, remove_unused_columns=False),
        "model": run.policy_argument(),
        "ref_model": run.reference_model(),
        "train_dataset": run.dataset("labelled"),
        **run.evaluation("labelled"),
        "processing_class": run.tokenizer,
        "peft_config": run.peft_config(),
    }
    # The KL term pairs rows within a micro-batch, and is then averaged over the ranks.
    run.equals("same_ranks")
    return construct(trainer_class, parts, transformers_api.TRAINER_RENAMES)
