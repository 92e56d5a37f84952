"""The order of a Trainer's rows, where a comparison needs a say in it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from samestep.records import changes
from samestep.records.job import Job


def as_on_several_ranks(order: Sequence[int], job: Job) -> list[int]:
    """One process gets the rows that the ranks of the case have: those of the epoch, then its first ones again."""
    return list(itertools.islice(itertools.cycle(order), job.padded_rows) if job.ranks == 1 and job.rows else order)


def order_rows(trainer: Any, job: Job) -> None:
    if job.data == "some-images":
        changes.note("Rows are not shuffled, so that only the first rank has an image in each step.")
        trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(trainer.train_dataset)
    if job.data == "stream" or job.padded_rows == job.rows or job.ranks > 1:
        return

    class Padded(torch.utils.data.BatchSampler):  # type: ignore[misc]
        def __iter__(self) -> Iterator[list[int]]:
            rows = as_on_several_ranks(list(self.sampler), job)
            return (rows[start : start + self.batch_size] for start in range(0, len(rows), self.batch_size))

        def __len__(self) -> int:
            return math.ceil(float(job.padded_rows / self.batch_size))

    def padded_loader() -> Any:
        loader = stock()
        if type(loader.batch_sampler) is torch.utils.data.BatchSampler:
            loader.batch_sampler.__class__ = Padded
        return loader

    stock, trainer.get_train_dataloader = trainer.get_train_dataloader, padded_loader
