"""Making a tiny model with random weights sample completions that a trainer can use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from samestep.recipes.support import data
from samestep.records import changes
from samestep.records.script import Training
from samestep.records.tokens import EOS, PAD
from samestep.worker.hooks import around

#: The end token is this many times as likely as the model says, so that completions vary in length.
_EARLY_END = 20.0


def sample_words(job: Training) -> None:
    """Never draw padding, which trainers take for the end of a row, nor an image's token, which they cannot decode."""
    weights = torch.ones(len(data.VOCABULARY), device="cpu")
    weights[PAD], weights[EOS] = 0.0, _EARLY_END if job.ragged_rows else 1.0
    changes.note("Sampling draws no padding, and ends completions at different lengths.")

    def multinomial(original: Callable[..., Any], chances: Any, num_samples: int, *args: Any, **kwargs: Any) -> Any:
        if num_samples == 1 and chances.dim() == 2 and chances.shape[1] >= len(weights):
            chances = chances[:, : len(weights)] * weights.to(chances.device)
        return original(chances, num_samples, *args, **kwargs)

    around(torch, "multinomial", multinomial)
