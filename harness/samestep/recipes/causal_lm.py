"""The plain transformers Trainer on next-token prediction."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from samestep.recipes import _next_token
from samestep.recipes.support.run import Run
from samestep.worker.compat import construct, transformers_api


def build(run: Run) -> Any:
    arguments = run.arguments(transformers.TrainingArguments, **_next_token.data_arguments(run))
    kind = "masked_turns" if run.job.data == "chat" else "tokens"
    parts = {
        "model": run.with_adapter(run.load_model()),
        "args": arguments,
        "train_dataset": run.dataset(kind),
        **run.evaluation(kind),
        "data_collator": _collator(run),
        "processing_class": run.tokenizer,
    }
    trainer = construct(transformers.Trainer, parts, transformers_api.TRAINER_RENAMES)
    run.equals(transformers_api.token_loss_reference(trainer, run.job))
    return trainer


def _collator(run: Run) -> Any:
    if run.job.data.endswith("images"):
        return run.images.collate
    padding = {"pad_to_multiple_of": run.job.row_multiple}
    if run.job.data == "chat":
        collate = transformers.DataCollatorForSeq2Seq(run.tokenizer, **padding)
    else:
        collate = transformers.DataCollatorForLanguageModeling(run.tokenizer, mlm=False, **padding)

    def with_positions(rows: list[dict[str, Any]]) -> dict[str, Any]:
        batch = dict(collate(rows))
        return {**batch, "position_ids": torch.ones_like(batch["input_ids"]).cumsum(dim=1) - 1}

    return with_positions if run.job.row_multiple else collate
