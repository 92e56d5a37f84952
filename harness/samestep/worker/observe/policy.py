"""Following the policy of a loop that samples: its weights after each update, and the rows that it trains on."""

from __future__ import annotations

import dataclasses
import re
import sys
import time
from typing import Any

import torch

from samestep.records import codec
from samestep.records.recording import Recording, Samples
from samestep.records.rollouts import Completion, Origin, PolicyLog, version_name
from samestep.worker.compat import peft_api
from samestep.worker.observe.generations import MOST_VERSIONS, Generations, here
from samestep.worker.observe.models import reading_weights
from samestep.worker.observe.parts import plain_name
from samestep.worker.observe.steps import Steps
from samestep.worker.refusals import own_work

#: The usual names of the settings that let a sampler lag behind the policy.
_LAG = re.compile(r"(?i)(?!.*ref).*(staleness|async[-_]generat|(sync|broadcast)\w*[-_](steps|freq|every|interval)).*")
_MOST_ROWS, _MOST_NUMBERS = 512, 4096


class Policy:
    """It does nothing until something in the run has sampled."""

    def __init__(self, steps: Steps, recording: Recording, generations: Generations) -> None:
        self.log = PolicyLog()
        self._steps, self._recording, self._generations = steps, recording, generations
        self._has_first_version = False
        self._sampled_in: int | None = None
        self._copies: dict[str, str] = {}

    def install(self) -> None:
        steps = self._steps
        steps.passes.on_rows, steps.on_version = self._note_rows, self._note_update
        steps.inputs.on_numbers, steps.inputs.on_generated = self._note_numbers, self._note_generated
        steps.inputs.on_draw = self._note_draw

    @property
    def is_active(self) -> bool:
        return len(self.log.updated_at) < MOST_VERSIONS and self._generations.folder.exists()

    def _note_rows(self, first: Any) -> None:
        if not self.is_active:
            return
        if not first.is_floating_point() and first.dim() == 2 and len(self.log.rows) < _MOST_ROWS:
            self.log.rows += first.tolist()
        if not self._has_first_version:
            self._store_version()

    def _note_numbers(self, values: Any) -> None:
        while isinstance(values, list | tuple) and values:
            values = values[0]
        if type(values) is float and values < 0 and len(self.log.numbers) < _MOST_NUMBERS:
            self.log.numbers.append(values)

    def _note_update(self) -> None:
        if self._steps.updates > len(self.log.updated_at):
            is_active = self.is_active and self._has_first_version
            self.log.updated_at += [time.time()] if len(self.log.updated_at) < MOST_VERSIONS else []
            if is_active:
                self._store_version()

    def _store_version(self) -> None:
        """Buffers count only right after an update, since the forward pass in progress may change them."""
        steps, log, models = self._steps, self.log, self._steps.models
        log.rank = steps.note_rank()
        with reading_weights():
            weights = [weight for weight in models.weights() if weight.parts]
            idle = models.left_to_others(weights)
            trained = {_prefix(w.parts[0].name) for w in weights if w.is_trained and w.parts[0].name not in idle}
            own = (w.parts[0] for w in weights if not w.is_buffer or self._has_first_version)
            parts = [part for part in own if _prefix(part.name) in trained and part.tensor.is_floating_point()]
            sketches = {part.key: part.sketch() for part in parts}
            self._generations.store_weights(sketches, version_name(log.rank, len(log.updated_at)))
            log.dtypes = {part.name: str(part.tensor.dtype).removeprefix("torch.") for part in parts}
            for prefix, model in models.roots():
                layers = ((path, layer) for path, layer in model.named_modules() if peft_api.has_adapter(layer))
                log.adapters |= {prefix + plain_name(path): peft_api.lora_form(layer) for path, layer in layers}
            log.allowed_lag = self._allowed_lag()
            codec.write(self._generations.folder / f"rank-{log.rank}.json", log)
        self._has_first_version = True
        if not self._recording.samples:  # an engine has drawn them, and replays must know that the loop samples
            self._recording.samples.append(Samples(None, log.rank))

    def _allowed_lag(self) -> int | None:
        trainer = self._steps.drivers.trainer
        settings = dict(vars(getattr(trainer, "args", None) or dataclasses.MISSING))
        for word, following in zip(sys.argv, [*sys.argv[1:], ""], strict=True):
            name, _, value = word.partition("=")
            settings |= {name: int(value or following)} if (value or following).isdecimal() else {}
        lags = [int(value) for name, value in settings.items() if isinstance(value, int) and _LAG.fullmatch(name)]
        return max(lags, default=0 if trainer else None)

    @own_work("record what was sampled")
    def _note_generated(self, prompts: Any, mask: Any, sequences: Any) -> None:
        if not all(torch.is_tensor(each) and each.dim() == 2 for each in (prompts, sequences)):
            return
        width, copies = prompts.size(1), max(len(sequences) // len(prompts), 1)
        given, whole = prompts.tolist(), sequences.tolist()
        kept = mask.tolist() if torch.is_tensor(mask) and mask.shape == prompts.shape else [[1] * width] * len(given)
        completions = [
            Completion(
                [token for token, counts in zip(row, kept[index // copies], strict=False) if counts], row[width:]
            )
            for index, row in enumerate(whole)
            if row[:width] == given[index // copies]  # an encoder's input is no part of what its decoder makes
        ]
        if self._sampled_in is not None:  # a greedy search, as in an evaluation, is no rollout
            self._generations.add([self._steps.note_rank()], completions=completions)

    def _note_draw(self) -> None:
        """Record the weights of a model that samples although no optimizer trains it."""
        steps, sampler = self._steps, self._steps.passes.latest_module()
        if self._sampled_in == steps.updates or steps.updates >= MOST_VERSIONS or not self._generations.is_storing:
            return
        self._sampled_in = steps.updates
        self._generations.folder.mkdir(exist_ok=True)
        if steps.drivers.trainer:  # it samples from its policy, or on purpose from a teacher
            return
        with reading_weights():
            prefixes = [prefix for prefix, model in steps.models.roots() if sampler in model.modules()]
            weights = [weight for weight in steps.models.weights() if weight.parts]
            own = [w.parts[0] for w in weights if _prefix(w.parts[0].name) in prefixes]
            own = [part for part in own if part.tensor.is_floating_point()]
            idle = steps.models.left_to_others(weights)
            if not own or not all(part.is_whole and part.name in idle for part in own):
                return
            name = self._generations.store_weights({_path(part.name): part.sketch() for part in own})
            how = "held by a copy of the policy"
            origins = {_path(p.name): Origin(how, here(), str(p.tensor.dtype).removeprefix("torch.")) for p in own}
            first = self._copies.setdefault(prefixes[0], name)
            self._generations.add([steps.note_rank()], weights=name, first_weights=first, origins=origins)


def _prefix(name: str) -> str:
    return f"{name.partition(':')[0]}:"


def _path(name: str) -> str:
    return name.partition(":")[2]
