"""Following the rewards of a Trainer that scores its samples with functions, from those functions to its loss."""

from __future__ import annotations

import functools
import inspect
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

from samestep.records import changes
from samestep.records.rollouts import PolicyLog, Scored
from samestep.virtual.core.patching import after_import
from samestep.worker.compat import trainer_api
from samestep.worker.hooks import around
from samestep.worker.observe.generations import here

_MOST_COMPLETIONS = 512


class Rewards:
    def __init__(self, log: PolicyLog, *, varies_them: bool) -> None:
        """A made-up model never solves a task, so all its rewards would be equal, and its gradient zero."""
        self._log, self._varies_them = log, varies_them
        self._scored: list[Scored] = []

    def install(self) -> None:
        after_import("transformers.trainer", lambda module: around(module.Trainer, "train", self._train))

    def _train(self, original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        functions, weights = trainer_api.reward_functions(trainer)
        plain = [index for index, function in enumerate(functions) if _is_plain(function)]
        for index in plain:
            sign = weights[index] if len(plain) == len(functions) else 0
            functions[index] = self._watching(functions[index], sign, is_first=index == plain[0])
        if plain:
            around(trainer, "compute_loss", self._compute_loss)
        return original(trainer, *args, **kwargs)

    def _watching(self, function: Callable[..., Any], weight: float, *, is_first: bool) -> Callable[..., Any]:
        """A `weight` of 0 says that these rewards do not decide the order of the completions."""

        @functools.wraps(function)
        def score(*args: Any, **kwargs: Any) -> Any:
            rewards = function(*args, **kwargs)
            completions = kwargs.get("completion_ids") or kwargs.get("completions") or (args and args[0])
            if not isinstance(rewards, list) or not isinstance(completions, list) or len(rewards) != len(completions):
                return rewards
            if is_first and self._varies_them:
                changes.note("Each reward got a small term that follows from its completion, so that rewards differ.")
                terms = (_fingerprint(completion) / 2**32 for completion in completions)
                rewards = [None if each is None else each + term for each, term in zip(rewards, terms, strict=True)]
            if is_first:
                pairs = zip(kwargs.get("completion_ids") or (), kwargs.get("prompts") or (), strict=False)
                self._scored = [Scored([*map(int, tokens)], _fingerprint(prompt), []) for tokens, prompt in pairs]
                self._log.scored += self._scored if len(self._log.scored) < _MOST_COMPLETIONS else []
                self._log.reward_place = here()
            for scored, reward in zip(self._scored if weight else (), rewards, strict=False):
                scored.rewards.append(None if reward is None or reward != reward else float(reward) * weight)
            return rewards

        return score

    def _compute_loss(self, original: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(inputs, Mapping) and len(self._log.advantages) < _MOST_COMPLETIONS:
            self._log.advantages += trainer_api.advantages_in(inputs)
        return original(model, inputs, *args, **kwargs)


def _is_plain(function: Any) -> bool:
    is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
    return callable(function) and not is_async and not isinstance(function, torch.nn.Module)


def _fingerprint(value: Any) -> int:
    return zlib.crc32(repr(value).encode(errors="replace"))
