"""The observer of a run at full size. It follows the same steps and events as any other, and reads no values."""

from __future__ import annotations

import collections
import functools
import math
from typing import Any

import torch

from samestep import virtual
from samestep.records import fit
from samestep.records.job import Job
from samestep.records.recording import Step
from samestep.virtual.core import ledger
from samestep.virtual.core.patching import after_import
from samestep.worker.fit import generation
from samestep.worker.fit.evaluations import Evaluations
from samestep.worker.fit.gauge import Gauge
from samestep.worker.fit.longest import LongestBatches
from samestep.worker.hooks import around
from samestep.worker.observe.meter import meter
from samestep.worker.observer import Observer
from samestep.worker.reporter import Reporter


class FullSizeObserver(Observer):
    def __init__(self, job: Job, reporter: Reporter, *, is_launched: bool) -> None:
        virtual.make_hollow(fit.allowance(job.layout.gpus))
        if job.layout.gpu_memory is None:  # a comparison of stacks has no GPU in mind
            for account in ledger.accounts.values():
                account.limit = 1 << 60
        super().__init__(job, reporter, is_launched=is_launched)
        self._gauge = gauge = Gauge("resuming" if job.rehearsal.resumption else "loading")
        self._fit = self._recording.fit = fit.RankFit()
        self._counted = 0
        steps = self._steps
        self._evaluations, loaders = Evaluations(), steps.loaders
        steps.passes.has_ended, loaders.is_storing = True, False
        loaders.reorder = LongestBatches(lambda each: bool(loaders.trained_on) and not loaders.trains_like(each))
        steps.on_version, steps.passes.on_rows = self._count_step, self._note_input
        steps.passes.on_pass = functools.partial(self._begin_pass, steps.passes.on_pass)
        if self._conductor:
            self._conductor.saves.on_save = lambda: gauge.rename("saving")
        after_import(
            "transformers.generation.utils",
            lambda module: around(module.GenerationMixin, "generate", functools.partial(generation.generate, gauge)),
        )

    def before_exit(self, *, is_clean: bool) -> None:
        if not self._compared and self._counted and is_clean:
            self._end_compared_steps()
        super().before_exit(is_clean=is_clean)

    def write_recording(self) -> None:
        self._gauge.write_to(self._fit)
        if self._compared:
            meter.end_run()
            self._compared.usage = self._recording.usage
        super().write_recording()

    def _begin_pass(self, follow: Any, module: Any) -> None:
        follow(module)
        if torch.is_grad_enabled():
            self._reporter.send("training")
        evaluated = None if torch.is_grad_enabled() else self._steps.loaders.untrained
        self._gauge.begin("evaluation" if evaluated else "training")
        if evaluated:
            self._evaluations.begin_pass(evaluated)

    def _note_input(self, first: Any) -> None:
        self._fit.largest_input = max(self._fit.largest_input or [0], list(first.shape), key=math.prod)

    def _count_step(self) -> None:
        if self._steps.updates == self._counted:
            return
        self._counted = self._steps.updates
        self._gauge.begin("training")
        meter.end_step()
        if not self._compared:
            self._recording.steps.append(Step(self._steps.loaders.batches_in(self._counted), [], []))
            if not self._rehearsal.resumption:
                self._after_step(collections.Counter({0: self._counted}))
            else:
                self._save()
                self._stop()


def observer_for(job: Job, reporter: Reporter, *, is_launched: bool) -> Observer:
    return (FullSizeObserver if job.is_hollow else Observer)(job, reporter, is_launched=is_launched)
