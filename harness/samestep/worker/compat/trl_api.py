"""TRL, across its releases."""

from __future__ import annotations

import importlib
import importlib.util
from typing import Any

import transformers

from samestep.worker.compat import accepts
from samestep.worker.refusals import Unsupported

PPO_RENAMES = {"args": "config", "model": "policy", "ref_model": "ref_policy", "processing_class": "tokenizer"}


def find_class(name: str, area: str) -> Any | None:
    """A class from TRL's top level or, where it has moved there, from `trl.experimental.<area>`."""
    trl = importlib.import_module("trl")
    if importlib.util.find_spec("trl.experimental") and importlib.util.find_spec(f"trl.experimental.{area}"):
        moved = getattr(importlib.import_module(f"trl.experimental.{area}"), name, None)
        if moved:
            return moved
    return getattr(trl, name, None)


def trainer_classes(prefix: str) -> tuple[Any, Any]:
    """The trainer and its config class. Early trainers have none of their own."""
    trainer = find_class(f"{prefix}Trainer", prefix.lower())
    if trainer is None:
        raise Unsupported(f"this release of TRL has no {prefix}Trainer")
    return trainer, find_class(f"{prefix}Config", prefix.lower()) or transformers.TrainingArguments


def constructor_arguments(trainer_class: Any, config_class: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Return those of `values` that belong in the constructor of a trainer that has no config class yet."""
    fields = config_class.__dataclass_fields__
    return {
        name: value for name, value in values.items() if name not in fields and accepts(trainer_class.__init__, name)
    }


def may_count_tokens(config_class: Any) -> bool:
    """Whether a trainer's batches have labels to count.

    Of TRL's trainers, only SFT's do. Some Trainers crash if told to count the tokens of the others.
    """
    bases = [base.__name__ for base in config_class.__mro__ if base.__module__.startswith("trl.")]
    return not bases or "SFTConfig" in bases


def leaves_loop_to_user(trainer_class: Any) -> bool:
    """Whether the user has to call `generate` and `step`, as for PPO up to TRL 0.11."""
    return hasattr(trainer_class, "step")


def takes_value_model(trainer_class: Any) -> bool:
    return accepts(trainer_class.__init__, "value_model")


def takes_reward_functions(trainer_class: Any) -> bool:
    """Whether a trainer scores with functions. Early RLOO, a variant of PPO's loop, does not."""
    return accepts(trainer_class.__init__, "reward_funcs")


def samples_per_step(arguments: Any) -> bool:
    """Whether an online trainer samples once for each step. Early releases sample for each micro-batch."""
    return hasattr(arguments, "steps_per_generation")


def tokenizes_pairs(trainer_class: Any) -> bool:
    """Whether the reward trainer tokenizes its data. Early releases leave that to the user."""
    return hasattr(trainer_class, "_prepare_dataset")


def is_mean_over_pairs(arguments: Any, for_constructor: dict[str, Any]) -> bool:
    """Whether DPO has its standard loss. Others mix in means over tokens, or compare pairs within a micro-batch."""
    loss_type = getattr(arguments, "loss_type", for_constructor.get("loss_type", "sigmoid"))
    return loss_type in ("sigmoid", ["sigmoid"]) and not getattr(arguments, "rpo_alpha", None)


def is_mean_over_step(arguments: Any) -> bool:
    """Whether an online trainer's loss spans a step. BNPO and the entropy mask are defined per micro-batch."""
    return getattr(arguments, "loss_type", None) != "bnpo" and getattr(arguments, "top_entropy_quantile", 1.0) == 1.0
