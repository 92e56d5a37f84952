"""Generating at full size. Every completion runs to its limit, of which only a few tokens are really generated."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from samestep.virtual.core import hollow, labels, ledger, sites
from samestep.virtual.core.operators import tensors_in
from samestep.worker.fit.gauge import Gauge

_GENERATED = 3
_PER_TOKEN_OUTPUTS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")


def generate(gauge: Gauge, original: Callable[..., Any], model: Any, *args: Any, **options: Any) -> Any:
    """Stand in for transformers' `generate`. The cache of the tokens that are left out is booked all the same."""
    given = args[1] if len(args) > 1 else options.get("generation_config")

    def setting(name: str) -> Any:
        values = options.get(name), getattr(given, name, None), getattr(model.generation_config, name, None)
        return next((value for value in values if value is not None), None)

    hollow.assume("Every completion was taken to run to its limit of tokens.")
    prompts: Any = args[0] if args else options.get("input_ids", options.get("inputs"))
    is_plain = torch.is_tensor(prompts) and not model.config.is_encoder_decoder
    wanted = is_plain and (setting("max_new_tokens") or (setting("max_length") or 0) - prompts.size(1))
    with gauge.during("generation"):
        if wanted <= _GENERATED or any(map(setting, _PER_TOKEN_OUTPUTS)):
            return original(model, *args, **options)
        blocks: list[ledger.Block | None] = []

        def grow_cache(module: Any, inputs: Any, output: Any) -> None:
            cache = getattr(output, "past_key_values", None)
            holders = getattr(cache, "layers", None) or [cache]  # older releases keep lists in the cache itself
            tensors = list(tensors_in([[*getattr(each, "__dict__", {}).values()] for each in holders]))
            # A cache that is allocated whole, or has no axis of tokens, does not grow.
            for tensor in (each for each in tensors if each.dim() > 2 and each.size(-2) == prompts.size(1) + 1):
                if account := ledger.accounts.get(labels.device_of(tensor)):
                    size = tensor.nbytes // tensor.size(-2) * (wanted - _GENERATED)
                    blocks.append(account.allocate(size, sites.caller()))

        few = {"max_new_tokens": _GENERATED, "min_new_tokens": _GENERATED}
        with model.register_forward_hook(grow_cache):
            result = original(model, *args, **options | few)
        rows = getattr(result, "sequences", result)
        rows = torch.cat([rows, rows[:, -1:].expand(-1, wanted - _GENERATED)], 1)
        if torch.is_tensor(result):
            return rows
        result.sequences = rows
        return result
