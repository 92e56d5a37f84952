"""Recording a run's first evaluation with the numbers that it reports, or giving one process its weights and rows."""

from __future__ import annotations

import builtins
import collections
import logging
import numbers
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from samestep.records.timeline import Evaluation, EvaluationReplay, Reported
from samestep.virtual.core import sites
from samestep.virtual.core.patching import after_import
from samestep.worker.compat.loading_api import LIGHTNING_PACKAGES
from samestep.worker.hooks import around
from samestep.worker.observe import epochs, rows
from samestep.worker.observe.iterations import MOST_ROWS, Iteration, is_indexed
from samestep.worker.observe.models import Models, reading_weights
from samestep.worker.refusals import own_work
from samestep.worker.rehearsal.board import Board
from samestep.worker.replay.weights import WeightReader, WeightWriter

#: A decimal number, with the word before it and a unit of time after it.
_NUMBER = re.compile(r"(?:([A-Za-z][\w/@-]*)[^\w\n-]*)?(?<![\w.])(-?\d+\.(\d+)(e[-+]?\d+)?)(?![\d.])(\s?m?s\b)?")
_MOST_NUMBERS = 200


class FirstEvaluation:
    """Its numbers are those reported from its last batch until the loop takes a batch of another iteration."""

    def __init__(self, board: Board, models: Models, source: Path, replay: EvaluationReplay | None) -> None:
        self.is_over = self._has_begun = False
        self._board, self._models, self._folder, self._replay = board, models, source / "evaluation", replay
        self._iteration: Iteration | None = None
        self._scripted: Iteration | None = None
        self._numbers: list[Reported] = []
        self._counts: collections.Counter[str] = collections.Counter()

    def install(self) -> None:
        around(builtins, "print", self._print)
        around(logging.Logger, "handle", self._log)
        after_import("transformers.trainer_callback", lambda m: around(m.CallbackHandler, "on_log", self._metrics(4)))
        after_import("accelerate.accelerator", lambda m: around(m.Accelerator, "log", self._metrics(1)))
        for package in LIGHTNING_PACKAGES:
            after_import(f"{package}.trainer.connectors.logger_connector.logger_connector", self._install_lightning)

    def start(self, iteration: Iteration) -> None:
        """In a replay, the same loader gives the batches that the ranks evaluated."""
        replay = self._replay
        if replay and self._board.step and not self._scripted and _name_of(iteration) == replay.loader:
            dataset = iteration.base.dataset
            places = {row: place for place, row in enumerate(epochs.whole_dataset(dataset, [*range(len(dataset))])[1])}
            if all(row in places for batch in replay.batches for row in batch):
                script = ([places[row] for row in batch] for batch in replay.batches)
                iteration.script = script if replay.batches else None
                self._scripted, iteration.cut = iteration, None
            if replay.reseeds:
                rows.seed_everything(2**31)

    def note_pass(self, iteration: Iteration | None, *, is_evaluating: bool) -> None:
        """Call before each forward pass, with the iteration whose batch it follows."""
        if self._replay and self._replay.reseeds and not self._has_begun:
            self._change_weights()  # for the training alone, since the evaluation is given the recorded ones
        self._has_begun = True
        if self._iteration and not (is_evaluating and iteration is self._iteration):
            self.end()
        elif self._iteration:
            self._numbers.clear()  # those of single batches
            self._counts.clear()
        elif is_evaluating and iteration and not self.is_over and is_indexed(iteration.base):
            self._begin(iteration)

    @own_work("record an evaluation")
    def end(self) -> None:
        iteration, self._iteration = self._iteration, None
        if iteration:
            self.is_over = True
            self._board.write("evaluated", evaluation=_described(iteration, self._numbers))

    def _begin(self, iteration: Iteration) -> None:
        if self._replay and iteration is not self._scripted:
            return None
        self._iteration = iteration
        with reading_weights():
            if not self._replay:
                self._folder.mkdir(exist_ok=True)
                (writer := WeightWriter(self._folder)).take(self._models.weights())
                return writer.write(1, self._board.rank(), set())
            WeightReader(self._folder).give(self._models, self._models.weights(), 1)
        return self._change_weights() if self._replay.changes_weights else None

    def _change_weights(self) -> None:
        with reading_weights():
            for weight in (weight for weight in self._models.weights() if not weight.is_buffer):
                for part in (*weight.parts, *weight.master_copies):
                    part.tensor.data.copy_(part.tensor.flip(-1) * 1.5 if part.tensor.dim() else part.tensor)

    def _note(self, place: str, name: str, value: float, rounding: float) -> None:
        if len(self._numbers) < _MOST_NUMBERS:
            self._counts[key := f"{place} {name}"] += 1
            chain = sites.call_chain()
            site = next((each for each in chain if not each[0].co_name.startswith("print")), chain[0])
            at = sites.site_location(site), sites.site_source(site)
            self._numbers.append(Reported(f"{key} {self._counts[key]}", name, value, rounding, *at))

    def _note_text(self, text: Callable[[], str]) -> None:
        for name, number, decimals, exponent, unit in _NUMBER.findall(text()) if self._iteration else ():
            if not unit:
                rounding = 10.0 ** (int(exponent[1:] or 0) - len(decimals))
                self._note(sites.site_location(sites.caller()), name or "number", float(number), rounding)

    def _print(self, original: Callable[..., None], *values: Any, **options: Any) -> None:
        original(*values, **options)
        self._note_text(lambda: " ".join(map(str, values)))

    def _log(self, original: Callable[..., Any], logger: Any, record: logging.LogRecord) -> Any:
        self._note_text(record.getMessage)
        return original(logger, record)

    def _metrics(self, position: int) -> Callable[..., Any]:
        def note(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            logged = args[position] if len(args) > position else next(iter(kwargs.values()), None)
            for name, value in logged.items() if self._iteration and isinstance(logged, Mapping) else ():
                if isinstance(value, numbers.Real) or (type(value) is torch.Tensor and value.numel() == 1):
                    self._note("logged", str(name), float(value), 0.0)
            return original(*args, **kwargs)

        return note

    def _install_lightning(self, module: ModuleType) -> None:
        around(module._LoggerConnector, "log_metrics", self._metrics(1))


def _name_of(iteration: Iteration) -> str:
    size = len(epochs.whole_dataset(iteration.base.dataset, [])[0]) if is_indexed(iteration.base) else None
    return f"{sites.site_source(iteration.chain[-1])} over {size}"


def _described(iteration: Iteration, reported: list[Reported]) -> Evaluation:
    loader, cut = iteration.base, iteration.cut
    batches = [epochs.whole_dataset(loader.dataset, epochs.flat([indices]))[1] for indices in iteration.indices]
    is_whole = iteration.listed_rows <= MOST_ROWS and iteration.position == len(loader._index_sampler)
    taken = [*batches[: cut.at], *batches[cut.at + cut.skipped :]] if cut and cut.skipped else batches
    samplers = (loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None))
    return Evaluation(
        _name_of(iteration),
        len(loader.dataset),
        [row for batch in batches for row in batch] if is_whole else None,
        taken if is_whole and loader.batch_sampler is not None else [],
        any(getattr(sampler, "num_replicas", 1) > 1 for sampler in samplers),
        list(reported),
        sites.site_location(iteration.chain[0]),
        sites.site_source(iteration.chain[0]),
    )
