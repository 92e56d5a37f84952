"""vLLM's sampling parameters, and the draw of one sequence's tokens under them."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import Any

import numpy

from samestep.virtual.core.refusals import refuse, refused_class

ADVICE = "Turn off the option that needs it."
StructuredOutputsParams = GuidedDecodingParams = refused_class("vLLM's structured output", ADVICE)
_DEFAULTS: dict[str, Any] = {
    "n": 1,
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "seed": None,
    "logit_bias": None,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
    "allowed_token_ids": None,
    "max_tokens": 16,
    "min_tokens": 0,
    "stop": None,
    "stop_token_ids": None,
    "ignore_eos": False,
    "logprobs": None,
    "detokenize": True,
    "skip_special_tokens": True,
    "include_stop_str_in_output": False,
    "output_kind": 0,
    "spaces_between_special_tokens": True,
    "truncate_prompt_tokens": None,
}
_GREEDY_BELOW = 1e-5


class SamplingParams:
    """A parameter that is not implemented is refused by its name, unless it is off."""

    def __init__(self, **given: Any) -> None:
        for name in sorted(given.keys() - _DEFAULTS.keys()):
            if given[name] not in (None, False, [], {}) or type(given[name]) is int:
                refuse(f"vLLM's sampling parameter {name}", ADVICE)()
        vars(self).update(_DEFAULTS | {name: value for name, value in given.items() if value is not None})
        vars(self)["max_tokens"] = given.get("max_tokens", _DEFAULTS["max_tokens"])
        if self.temperature < _GREEDY_BELOW and self.n > 1:
            raise ValueError(f"n must be 1 when using greedy sampling, got {self.n}.")

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)

    def clone(self) -> SamplingParams:
        return copy.deepcopy(self)


@dataclass
class Sequence:
    """One completion in the making."""

    prompt: list[int]
    params: SamplingParams
    draws: Any
    #: It ends after this many tokens. If `end` is set, that is the last of them.
    length: int
    end: int | None
    stops: set[int]
    tokens: list[int] = field(default_factory=list)
    sampled: list[float] = field(default_factory=list)
    #: For each token, what the caller is told of it and of the likeliest others, each as a value and a rank.
    reported: list[dict[int, tuple[float, int]]] = field(default_factory=list)

    @property
    def has_stopped(self) -> bool:
        return bool(self.tokens) and self.tokens[-1] in self.stops

    @property
    def is_over(self) -> bool:
        return self.has_stopped or len(self.tokens) >= self.length

    def draw(self, logits: Any, mode: str) -> int:
        """Append a token. `mode` is the engine's `logprobs_mode`."""
        processed = self._processed(logits.copy())
        chances = _log_softmax(processed)
        if self.end is not None and len(self.tokens) + 1 == self.length:
            processed[self.end] = max(processed[self.end], processed[numpy.isfinite(processed)].min())
            token, chances = self.end, _log_softmax(processed)
        elif self.params.temperature < _GREEDY_BELOW:
            token = int(processed.argmax())
        else:
            # The race of exponential clocks, unlike a cumulative sum, is not moved by the rounding of other tokens.
            token = int(
                (chances - numpy.log(self.draws.standard_exponential(len(chances), "float32") + 1e-30)).argmax()
            )
        self.tokens.append(token)
        self.sampled.append(float(chances[token]))
        if (count := self.params.logprobs) is not None:
            told = processed if mode.startswith("processed") else logits
            told = _log_softmax(told) if mode.endswith("logprobs") else told
            others = numpy.argsort(-told)[: count if count > 0 else None].tolist() if count else []
            self.reported.append(
                {each: (float(told[each]), int((told > told[each]).sum()) + 1) for each in (token, *others)}
            )
        return token

    def _processed(self, logits: Any) -> Any:
        """The order is vLLM's: masks and biases, penalties, the temperature, and then the cuts."""
        params = self.params
        if params.allowed_token_ids:
            logits[numpy.setdiff1d(numpy.arange(len(logits)), params.allowed_token_ids)] = -numpy.inf
        for token, bias in (params.logit_bias or {}).items():
            logits[int(token)] += bias
        if len(self.tokens) < params.min_tokens:
            logits[list(self.stops)] = -numpy.inf
        seen, penalty = list({*self.prompt, *self.tokens}), params.repetition_penalty
        logits[seen] = numpy.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        for token in set(self.tokens):
            logits[token] -= params.presence_penalty + params.frequency_penalty * self.tokens.count(token)
        if params.temperature < _GREEDY_BELOW:
            return logits
        logits /= params.temperature
        if params.min_p:
            logits[logits < logits.max() + numpy.log(params.min_p)] = -numpy.inf
        if 0 < params.top_k < len(logits):
            logits[logits < numpy.partition(logits, -params.top_k)[-params.top_k]] = -numpy.inf
        if params.top_p < 1:
            order = numpy.argsort(logits)[:-1]
            logits[order[numpy.exp(_log_softmax(logits))[order].cumsum() <= 1 - params.top_p]] = -numpy.inf
        return logits


def _log_softmax(logits: Any) -> Any:
    shifted = logits - logits.max()
    return shifted - numpy.log(numpy.exp(shifted).sum())
