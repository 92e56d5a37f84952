"""TRL's supervised fine-tuning."""

from __future__ import annotations

from typing import Any

from samestep.worker.compat import construct, transformers_api, trl_api
from samestep.worker.run import Run


def build(run: Run) -> Any:
    trainer_class, config_class = trl_api.trainer_classes("SFT")
    own = trl_api.constructor_arguments(
        trainer_class, config_class, {"dataset_text_field": "text", **run.job.trainer_args}
    )
    parts = {
        **own,
        "args": run.arguments(config_class, without=own, dataset_text_field="text", loss_type="nll"),
        "model": run.policy_argument(),
        "train_dataset": run.dataset("text"),
        "processing_class": run.tokenizer,
        "peft_config": run.peft_config(),
    }
    trainer = construct(run.with_momentum(trainer_class), parts, transformers_api.TRAINER_RENAMES)
    run.equals(transformers_api.token_loss_reference(trainer, run.job))
    return trainer
