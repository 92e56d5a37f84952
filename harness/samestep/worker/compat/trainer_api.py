"""The Trainer of transformers and its subclasses, as the observer sees them. Importing this imports no library."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any

from samestep.records import changes

#: The attributes in which trainers keep each model, best first.
_ROLE_ATTRIBUTES = {
    "policy": ("policy_model", "policy", "model"),
    "reference": ("ref_model", "ref_policy"),
    "reward": ("reward_model",),
    "value": ("value_model",),
}


def models_by_role(trainer: Any) -> dict[str, Any]:
    return {
        role: next((model for name in names if (model := getattr(trainer, name, None)) is not None), None)
        for role, names in _ROLE_ATTRIBUTES.items()
    }


def reward_functions(trainer: Any) -> tuple[list[Any], list[float]]:
    """Return the trainer's own list of them, and their weights."""
    functions, weights = getattr(trainer, "reward_funcs", None), getattr(trainer, "reward_weights", None)
    if not isinstance(functions, list):
        return [], []
    return functions, [1.0] * len(functions) if weights is None else [float(weight) for weight in weights]


def advantages_in(batch: Mapping[str, Any]) -> list[tuple[list[int], float]]:
    """Return each completion of a batch with its advantage, where it has one for all its tokens."""
    tokens, advantages = batch.get("completion_ids"), batch.get("advantages")
    if tokens is None or advantages is None or getattr(advantages, "shape", None) != (len(tokens),):
        return []
    return list(zip(tokens.tolist(), advantages.tolist(), strict=True))


def wrapper_in(variables: Mapping[str, str]) -> str | None:
    """Return the kind of sharding that `accelerate launch` has asked for."""
    asked = {"fsdp": "ACCELERATE_USE_FSDP", "zero": "ACCELERATE_USE_DEEPSPEED"}
    return next((wrapper for wrapper, name in asked.items() if variables.get(name, "").lower() == "true"), None)


def wrapper_of(arguments: Any) -> str | None:
    return "zero" if getattr(arguments, "deepspeed", None) else "fsdp" if getattr(arguments, "fsdp", None) else None


def precision_of(arguments: Any) -> str | None:
    return next((name for name in ("bf16", "fp16") if getattr(arguments, name, False)), None)


def is_about_training(logs: Mapping[str, Any]) -> bool:
    """Whether a Trainer's log is that of its last steps, and neither an evaluation's nor the closing summary."""
    return not any(name.startswith("eval_") or name.endswith("_runtime") for name in logs)


def without_empty_groups(create_optimizer: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """DeepSpeed drops empty parameter groups behind the scheduler's back, which torch refuses from 2.10 on.

    Before release 5, transformers never met such a torch, so it would fail here for a pair that its users never had.
    """
    optimizer = create_optimizer(trainer, *args, **kwargs)
    is_older = int(sys.modules["transformers"].__version__.split(".")[0]) < 5
    if is_older and getattr(trainer, "is_deepspeed_enabled", False) and sys.modules["torch"].__version__ >= "2.10":
        used = [group for group in optimizer.param_groups if group["params"]]
        if len(used) < len(optimizer.param_groups):
            changes.note("Empty parameter groups are dropped, because the stack's torch is newer than its Trainer.")
            optimizer.param_groups[:] = used
    return optimizer
