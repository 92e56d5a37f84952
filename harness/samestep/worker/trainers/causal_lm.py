"""The plain transformers Trainer on next-token prediction."""

from __future__ import annotations

from typing import Any

import transformers

from samestep.worker.compat import construct, transformers_api
from samestep.worker.run import Run


def build(run: Run) -> Any:
    arguments = run.arguments(transformers.TrainingArguments)
    parts = {
        "model": run.with_adapter(run.load_model()),
        "args": arguments,
        "train_dataset": run.dataset("tokens"),
        **run.evaluation("tokens"),
        "data_collator": transformers.DataCollatorForLanguageModeling(run.tokenizer, mlm=False),
        "processing_class": run.tokenizer,
    }
    trainer = construct(run.with_momentum(transformers.Trainer), parts, transformers_api.TRAINER_RENAMES)
    run.equals(transformers_api.token_loss_reference(trainer, run.job))
    return trainer
