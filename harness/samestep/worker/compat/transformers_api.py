"""transformers, across its releases."""

from __future__ import annotations

import dataclasses
import difflib
from typing import Any

import transformers

from samestep.records.job import Job
from samestep.records.trace import Reference
from samestep.worker.compat import accepts
from samestep.worker.refusals import Misconfigured

TRAINER_RENAMES = {"processing_class": "tokenizer"}


def make_config(config_class: Any, pinned: dict[str, Any], chosen: dict[str, Any]) -> Any:
    """Build a config. `pinned` fields are left out where this release lacks them, but `chosen` ones must exist."""
    fields = [field.name for field in dataclasses.fields(config_class) if field.init]
    for name in chosen:
        if name not in fields:
            nearest = difflib.get_close_matches(name, fields, n=1)
            hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
            raise Misconfigured(f"trainer_args: this stack's {config_class.__name__} has no field {name!r}{hint}")
    try:
        return config_class(**{**{name: value for name, value in pinned.items() if name in fields}, **chosen})
    except (ValueError, TypeError) as error:
        for name, value in chosen.items():
            if name in str(error) or (isinstance(value, str) and value and value in str(error)):
                raise Misconfigured(f"trainer_args: {config_class.__name__} refuses {name}: {error}") from None
        raise


def token_loss_reference(trainer: Any, job: Job) -> Reference:
    """Return the reference of a loss that is a mean over tokens.

    That mean equals the full batch's only if the Trainer counts the tokens over all micro-batches and ranks.
    """
    counts_tokens = accepts(transformers.Trainer.training_step, "num_items_in_batch")
    if not counts_tokens or not getattr(trainer, "model_accepts_loss_kwargs", True):
        return "micro_batches"
    if job.layout.data_parallel_size == 1 or getattr(trainer.args, "average_tokens_across_devices", False):
        return "full_batch"
    return "same_ranks"


def asks_for_evaluation(trainer_args: dict[str, Any]) -> bool:
    return any(trainer_args.get(name, "no") != "no" for name in ("eval_strategy", "evaluation_strategy"))
