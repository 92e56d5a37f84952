"""Letting Hypothesis draw configurations, and shrink those that fail."""

from __future__ import annotations

import contextlib
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hypothesis
from hypothesis import strategies
from hypothesis.errors import NoSuchExample

from samestep.engine.results import CaseResult
from samestep.records.finding import Finding
from samestep.scenario.case import Case
from samestep.scenario.load import make_case
from samestep.scenario.settings import Settings
from samestep.scenario.vocabulary import ATTENTIONS, DATA

#: Shrinking a failure that was found late may overrun the budget by this share of it.
SHRINKING_ALLOWANCE = 0.5
#: Hypothesis explores better in many short searches than in one whose end it cannot see.
_EXAMPLES_PER_SEARCH = 50


@dataclass(frozen=True)
class Space:
    """The values that configurations are drawn from. Earlier values count as simpler."""

    trainers: Sequence[str]
    modes: Sequence[str]
    checks: Sequence[str]

    def draw(self, pick: Callable[[Sequence[Any]], Any]) -> dict[str, Any]:
        """Draw a configuration, and return the settings that differ from the defaults.

        Every draw makes the same choices in the same order, which helps Hypothesis to shrink.
        """
        settings = {
            "trainer": pick(self.trainers),
            "parallelism": pick(self.modes),
            "gpus": pick([2, 4]),
            "grad_accum": pick([1, 2, 3, 4]),
            "adapter": pick(["none", "lora", "dora"]),
            "ragged_rows": pick([False, True]),
            "steps": pick([1, 2, 3]),
            "steps_per_epoch": pick([None, 1, 2]),
            "first_gpu": pick([0, 1]),
        }
        micro_batch_size = pick([2, 1, 3, 8])
        further = {
            "model": pick(["llama", "qwen3_moe", "qwen2_5_vl"]),
            "data": pick(DATA),
            "attention": pick(ATTENTIONS),
            "width": pick([64, 128]),
        }
        short_rows = pick([None, 1, 5])
        settings["gpus"] = max(settings["gpus"], Settings(parallelism=settings["parallelism"]).mode.default_gpus)
        point = Settings.model_validate(settings).with_implications()
        settings |= {
            "gpus": point.gpus if point.gpus > 1 else 2,
            "batch_size": micro_batch_size * point.replicas * point.grad_accum,
            "checks": list(self.checks),
        }
        if point.mode.splits_layers and point.first_gpu:
            settings["choose_gpus_by"] = "index"  # a device map that leaves out the first GPU
        else:
            settings["first_gpu"] = 0
        if short_rows:
            further["rows"] = settings["batch_size"] + short_rows
        if further["data"].endswith("images"):
            further["model"] = "qwen2_5_vl"
        for name, value in further.items():  # a draw is not spent on what its trainer or its mode cannot have
            if not Settings.model_validate({**settings, name: value}).with_implications().why_impossible():
                settings[name] = value
        defaults = Settings().model_dump(mode="json")
        return {name: value for name, value in settings.items() if value != defaults[name] or name in _ALWAYS_WRITTEN}


_ALWAYS_WRITTEN = ("trainer", "parallelism")


@dataclass(frozen=True)
class Discovery:
    """One distinct failure, with the simplest case that was found to show it."""

    #: The simplest settings that were found to give the finding.
    settings: dict[str, Any]
    result: CaseResult
    finding: Finding
    #: False if the time ran out first.
    is_fully_shrunk: bool


class _OutOfTime(BaseException):
    """The time budget is spent. This is no `Exception`, which Hypothesis would take for a failing example."""


class Explorer:
    """Runs drawn configurations until its budget is spent, and shrinks each one that fails in a new way."""

    def __init__(self, space: Space, run: Callable[[Case], CaseResult], budget: float, seed: int) -> None:
        self._space = space
        self._run = run
        self._random = random.Random(seed)
        self._deadline = time.monotonic() + budget
        self._shrinking_deadline = self._deadline + SHRINKING_ALLOWANCE * budget
        self._reported: set[tuple[str, str | None]] = set()
        #: The result of each case so far, by the text of its settings.
        self.results: dict[str, CaseResult] = {}

    def discoveries(self) -> Iterator[Discovery]:
        """Yield a discovery for each distinct finding, until the time is up or nothing new is drawn."""
        while time.monotonic() < self._deadline:
            tried = len(self.results)
            if discovery := self._search():
                self._reported.update(map(_identity, discovery.result.findings))
                yield discovery
            elif len(self.results) == tried:
                return

    def _search(self) -> Discovery | None:
        found: list[tuple[dict[str, Any], Finding]] = []

        def fails(settings: dict[str, Any]) -> bool:
            findings = self._result(settings, self._shrinking_deadline if found else self._deadline).findings
            if found:
                followed = [finding for finding in findings if _identity(finding) == _identity(found[0][1])]
            else:
                followed = [finding for finding in findings if _identity(finding) not in self._reported]
            found.extend((settings, finding) for finding in followed[:1])
            return bool(followed)

        @strategies.composite
        def configurations(draw: strategies.DrawFn) -> dict[str, Any]:
            return self._space.draw(lambda values: draw(strategies.sampled_from(values)))

        options = hypothesis.settings(
            max_examples=_EXAMPLES_PER_SEARCH,
            deadline=None,
            database=None,
            derandomize=False,
            phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
            suppress_health_check=list(hypothesis.HealthCheck),
            verbosity=hypothesis.Verbosity.quiet,
        )
        with contextlib.suppress(NoSuchExample, _OutOfTime):
            hypothesis.find(configurations(), fails, settings=options, random=random.Random(self._random.random()))
        if not found:
            return None
        settings, finding = found[-1]  # Hypothesis ends by running its simplest example again
        return Discovery(settings, self.results[repr(settings)], finding, time.monotonic() < self._shrinking_deadline)

    def _result(self, settings: dict[str, Any], deadline: float) -> CaseResult:
        if repr(settings) not in self.results:
            if time.monotonic() > deadline:
                raise _OutOfTime
            self.results[repr(settings)] = self._run(
                make_case(settings, Path.cwd(), varying=settings.keys() - {"checks"})
            )
        return self.results[repr(settings)]


def _identity(finding: Finding) -> tuple[str, str | None]:
    """Return what tells findings apart. The stack is fixed here, so the source line can be part of it."""
    return finding.signature, finding.location
