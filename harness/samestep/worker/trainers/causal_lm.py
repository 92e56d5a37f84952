"""The plain transformers Trainer on next-token prediction."""

from __future__ import annotations

from typing import Any

import transformers

from samestep.worker.compat import construct, transformers_api
from samestep.worker.run import Run


def build(run: Run) -> Any:
    arguments = run.arguments(transformers.TrainingArguments)
    model = run.load_model()
    if adapter := run.peft_config():
        import peft

        model = peft.get_peft_model(model, adapter)
    parts = {
        "model": model,
        "args": arguments,
        "train_dataset": run.dataset("tokens"),
        "data_collator": transformers.DataCollatorForLanguageModeling(run.tokenizer, mlm=False),
        "processing_class": run.tokenizer,
    }
    trainer = construct(run.with_momentum(transformers.Trainer), parts, transformers_api.TRAINER_RENAMES)
    run.equals(transformers_api.token_loss_reference(trainer, run.job))
    return trainer
