"""Counting what the batches would have kept that were left out of an evaluation, such as their logits."""

from __future__ import annotations

import torch

from samestep.virtual.core import hollow, ledger, sites
from samestep.virtual.core.known_devices import CUDA
from samestep.worker.observe.iterations import Iteration


class Evaluations:
    """All batches of an evaluation have the same rows, so whatever grows from the second to the third is kept."""

    def __init__(self) -> None:
        self._iteration: Iteration | None = None
        #: By the number of each batch, the bytes and the blocks that were live as it began.
        self._levels: dict[int, tuple[int, int]] = {}

    def begin_pass(self, iteration: Iteration) -> None:
        if iteration is not self._iteration:
            self._iteration, self._levels = iteration, {}
        if not (iteration.cut and iteration.cut.skipped and iteration.has_longest_rows):
            return
        account, number = ledger.accounts[CUDA[torch.cuda.current_device()]], len(iteration.steps)
        if number not in self._levels:
            self._levels[number] = account.all.bytes, account.all.blocks
            if number == 3 and 2 in self._levels and (growth := account.all.bytes - self._levels[2][0]) > hollow.LARGE:
                # Results that grow within as many tensors are concatenated, which needs them twice.
                copies = 2 if account.all.blocks <= self._levels[2][1] else 1
                batches = iteration.cut.skipped // iteration.batches_per_delivery
                hollow.assume("An evaluation keeps its results on the GPU, and each batch was taken to be its longest.")
                account.allocate(growth * batches * copies, sites.caller())  # for a moment, which sets the peak
