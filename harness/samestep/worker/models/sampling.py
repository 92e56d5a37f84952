"""Sampling that does not depend on the mode.

Stock sampling draws from each device's generator, so runs that should be equal would train on other completions.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy
import torch

from samestep.records import changes
from samestep.records.job import Job
from samestep.worker.models import data

#: Added to the end token's log-probability, so that completions vary in length.
_EARLY_END = 3.0


def use_keyed_sampling(job: Job, rank: int, current_step: Callable[[], int]) -> None:
    """Key each draw on the step, the position and the row's place in the global batch."""
    # Rounding noise would flip a token now and then, and every number after it. There, only the key decides.
    follows_model = job.precision == "fp32" and job.quantization != "int8"
    positions: Counter[int] = Counter()
    stock, replicas = torch.multinomial, job.layout.data_parallel_size
    changes.note("Sampling draws the same tokens for a row on whichever rank it is.")

    def multinomial(probabilities: Any, num_samples: int, *args: Any, **kwargs: Any) -> Any:
        if num_samples != 1 or probabilities.dim() != 2:
            return stock(probabilities, num_samples, *args, **kwargs)
        step, (rows, vocabulary) = current_step(), probabilities.shape
        positions[step] += 1
        noise = numpy.random.RandomState([job.seed, step, positions[step]]).gumbel(size=(replicas, rows, vocabulary))
        noise[..., data.PAD] = -numpy.inf  # trainers take a pad token for the end of the row
        noise[..., len(data.VOCABULARY) :] = -numpy.inf  # nor can they decode an image's token
        noise[..., data.EOS] += _EARLY_END * job.ragged_rows
        weights = probabilities.float() if follows_model else (probabilities > 0).float()
        scores = weights.log() + torch.from_numpy(noise[rank // job.layout.mesh.tensor]).to(weights)
        return scores.argmax(dim=-1, keepdim=True)

    torch.multinomial = multinomial
