"""TRL's supervised fine-tuning."""

from __future__ import annotations

import math
from typing import Any

from samestep.recipes import _next_token
from samestep.recipes.support.run import Run
from samestep.worker.compat import construct, transformers_api, trl_api
from samestep.worker.refusals import Misconfigured, Unsupported

#: Short enough for a tiny dataset to fill whole batches of packed rows.
_PACKED_LENGTH = 40
_ROWS_PER_PACK = 8


def build(run: Run) -> Any:
    trainer_class, config_class = trl_api.trainer_classes("SFT")
    own = trl_api.constructor_arguments(
        trainer_class, config_class, {"dataset_text_field": "text", **run.job.trainer_args}
    )
    defaults: dict[str, Any] = {"dataset_text_field": "text", **_next_token.data_arguments(run)}
    kind = "text"
    if run.job.data == "chat":
        if "assistant_only_loss" not in config_class.__dataclass_fields__:
            raise Unsupported("this release of TRL has no assistant-only loss")
        kind, defaults["assistant_only_loss"] = "chat", True
    elif run.job.data.endswith("images"):
        kind, defaults["dataset_kwargs"] = "tokens", {"skip_prepare_dataset": True}
    rows_per_step = run.job.rows_per_step
    if run.job.trainer_args.get("packing"):
        if run.job.trainer_args.get("max_length", _PACKED_LENGTH) is None:
            raise Misconfigured("trainer_args: packing needs a max_length to fill; give a number, or leave it out")
        defaults.update(max_length=_PACKED_LENGTH, max_seq_length=_PACKED_LENGTH, dataloader_drop_last=True)
        rows_per_step *= _ROWS_PER_PACK * math.ceil(run.job.trainer_args.get("max_length", 1) / _PACKED_LENGTH)
    parts = {
        **own,
        "args": run.arguments(config_class, without=own, **defaults),
        "model": run.policy_argument(),
        "train_dataset": run.dataset(kind, rows_per_step),
        **run.evaluation(kind),
        **({"data_collator": run.images.collate} if kind == "tokens" else {}),
        "processing_class": run.tokenizer,
        "peft_config": run.peft_config(),
    }
    trainer = construct(trainer_class, parts, transformers_api.TRAINER_RENAMES)
    run.equals(transformers_api.token_loss_reference(trainer, run.job))
    return trainer
