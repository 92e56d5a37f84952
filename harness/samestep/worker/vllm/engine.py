"""vLLM's `LLM`: generating, sleeping, and the ways into its worker through which trainers send their weights."""

from __future__ import annotations

import collections
import functools
import importlib
import os
import pkgutil
import zlib
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy
import torch

from samestep import virtual
from samestep.records import changes
from samestep.records.rollouts import Completion
from samestep.virtual.core import hollow, ledger, sites
from samestep.virtual.core.refusals import Refused, refuse, sentence
from samestep.worker.observe.generations import Generations, here
from samestep.worker.observe.steps import rank_and_world_size
from samestep.worker.vllm.sampling import ADVICE, SamplingParams, Sequence
from samestep.worker.vllm.weights import EngineModel

TokensPrompt = dict
#: The arguments that are refused unless they are off. The others that are not named below only tune the speed.
_UNIMPLEMENTED = ("enable_lora", "speculative_config", "return_sampling_mask", "logits_processors", "hf_overrides")
#: The fewest and the most tokens after which a made-up model's completion is ended.
_SHORT = (6, 16)


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str | None = None


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str
    stop_reason: int | str | None = None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: None = None
    finished: bool = True


class _Unimplemented(Refused, AttributeError):
    """A program that only looks whether an attribute is there goes on without it."""


class _Part(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        raise _Unimplemented(sentence(f"{name} of vLLM's engine", ADVICE))


class _Worker(_Part):
    def reload_weights(self) -> None:
        self.model_runner.model.reload()


class LLM(_Part):
    """With tensor parallelism, each rank holds the whole model, and those of a group draw the same."""

    def __init__(
        self,
        model: str,
        *,
        tokenizer: str | None = None,
        seed: int | None = 0,
        tensor_parallel_size: int = 1,
        gpu_memory_utilization: float = 0.92,
        max_model_len: int | None = None,
        enable_sleep_mode: bool = False,
        logprobs_mode: str = "raw_logprobs",
        distributed_executor_backend: str | None = None,
        worker_extension_cls: str = "",
        **others: Any,
    ) -> None:
        for name in (name for name in _UNIMPLEMENTED if others.get(name)):
            refuse(f"vLLM's argument {name}", ADVICE)()
        if int(others.get("data_parallel_size") or os.environ.get("VLLM_DP_SIZE", 1)) > 1:
            refuse("A vLLM server with data parallelism", "Give it a data_parallel_size of 1.")()
        changes.note("vLLM's stand-in generated with transformers, from its own copy of the weights.")
        self._seed, self._mode, self._place = seed or 0, logprobs_mode, here()
        self._can_sleep, self._asleep = enable_sleep_mode, set[str]()
        self._tensor_parallel_size, self._is_in_rank = (
            tensor_parallel_size,
            distributed_executor_backend == "external_launcher",
        )
        device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
        self._share = gpu_memory_utilization
        self._block: ledger.Block | None = None
        self._take_memory(device)
        options = {name: others[name] for name in ("revision", "trust_remote_code") if others.get(name)}
        self._model = EngineModel(str(model), device, options)
        self._tokenizer = importlib.import_module("transformers").AutoTokenizer.from_pretrained(
            tokenizer or model, **options
        )
        positions = getattr(
            getattr(self._model.config, "text_config", self._model.config), "max_position_embeddings", 2048
        )
        self._longest = max_model_len or positions
        bases = (_Worker, *([pkgutil.resolve_name(worker_extension_cls)] if worker_extension_cls else []))
        self._worker = type("Worker", bases, {})(device=device, model_runner=_Part(model=self._model))
        self.model_config = _Part(
            max_model_len=self._longest, model=str(model), hf_config=self._model.config, logprobs_mode=logprobs_mode
        )
        caches = dict.fromkeys(("reset_prefix_cache", "reset_encoder_cache", "reset_mm_cache"), lambda *_, **__: True)
        vars(self).update(caches)
        executor = _Part(driver_worker=self._worker)
        self.llm_engine = _Part(model_executor=executor, model_config=self.model_config, **caches)
        self._log = Generations.current
        self._first_weights = self._log and self._log.store_weights(self._model.sketches())
        self._drawn: collections.Counter[tuple[int, ...]] = collections.Counter()
        self._drawn_at = 0

    def get_tokenizer(self) -> Any:
        return self._tokenizer

    def collective_rpc(self, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None) -> list[Any]:
        call = getattr(self._worker, method) if isinstance(method, str) else functools.partial(method, self._worker)
        return [call(*args, **(kwargs or {}))]

    def sleep(self, level: int = 1, mode: str = "abort") -> None:
        if not self._asleep and self._can_sleep and level:
            self._asleep, self._block = {"weights", "kv_cache"}, None
            if level == 2:
                self._model.discard()

    def wake_up(self, tags: list[str] | None = None) -> None:
        if self._asleep and self._asleep >= {*(tags or ())}:
            self._asleep -= {*(tags or self._asleep)}
            if not self._asleep:
                self._take_memory(self._model.device)

    def chat(self, messages: Any, sampling_params: Any = None, **options: Any) -> list[RequestOutput]:
        settings = {name: options[name] for name in ("tools", "chat_template") if options.get(name)}
        settings |= {"add_generation_prompt": options.get("add_generation_prompt", True), "tokenize": False}
        render = functools.partial(
            self._tokenizer.apply_chat_template, **settings | (options.get("chat_template_kwargs") or {})
        )
        texts = [render(chat) for chat in ([messages] if isinstance(messages[0], dict) else messages)]
        rows = self._tokenizer(texts, add_special_tokens=False)["input_ids"]
        return self.generate([{"prompt_token_ids": row} for row in rows], sampling_params)

    def generate(
        self, prompts: Any, sampling_params: Any = None, *, use_tqdm: Any = True, **others: Any
    ) -> list[RequestOutput]:
        for name in (name for name, value in others.items() if value):
            refuse(f"The argument {name} of vLLM's generate", ADVICE)()
        if self._asleep:
            raise RuntimeError(f"CUDA error: an illegal memory access, since vLLM's {min(self._asleep)} is asleep")
        prompts = [prompts] if isinstance(prompts, str | dict) else list(prompts)
        every = (
            sampling_params
            if isinstance(sampling_params, list)
            else [sampling_params or SamplingParams()] * len(prompts)
        )
        groups = [self._start(self._tokens_of(p, params), params) for p, params in zip(prompts, every, strict=True)]
        sequences = [sequence for group in groups for sequence in group]
        if hollow.is_on:
            hollow.assume("Every completion was taken to run to its limit of tokens.")
            for each in sequences:
                each.tokens, each.sampled = [each.prompt[-1]] * each.length, [0.0] * each.length
                each.reported = [{token: (0.0, 1)} for token in each.tokens] if each.params.logprobs is not None else []
        elif fresh := [sequence for sequence in sequences if not self._replay(sequence)]:

            def choose(logits: Any) -> list[int]:
                return [
                    0 if each.is_over else each.draw(row, self._mode) for each, row in zip(fresh, logits, strict=True)
                ]

            self._model.run([each.prompt for each in fresh], max(each.length for each in fresh), choose)
        self._record(sequences)
        outputs = [[self._output(index, sequence) for index, sequence in enumerate(group)] for group in groups]
        texts = [prompt if isinstance(prompt, str) else None for prompt in prompts]
        return [RequestOutput(str(n), texts[n], group[0].prompt, outputs[n]) for n, group in enumerate(groups)]

    def _take_memory(self, device: Any) -> None:
        if virtual.is_installed() and device.type == "cuda" and self._share:
            account = ledger.accounts[device]
            if account.free < (wanted := int(account.capacity * self._share)) and not hollow.is_on:
                raise ValueError(
                    f"Free memory on device {device} ({account.free / 2**30:.2f} GiB) is less than desired GPU memory "
                    f"utilization ({self._share}, {wanted / 2**30:.2f} GiB)"
                )
            self._block = account.allocate(wanted, sites.caller())

    def _tokens_of(self, prompt: Any, params: SamplingParams) -> list[int]:
        prompt = {"prompt": prompt} if isinstance(prompt, str) else prompt
        prompt = prompt if isinstance(prompt, dict) else {"prompt_token_ids": prompt}
        if prompt.get("multi_modal_data"):
            refuse("An image in a prompt of vLLM's", "Generate with transformers; in TRL, that is use_vllm=False.")()
        tokens = [*map(int, prompt.get("prompt_token_ids") or self._tokenizer.encode(prompt["prompt"]))]
        tokens = tokens[-params.truncate_prompt_tokens :] if (params.truncate_prompt_tokens or 0) > 0 else tokens
        if not 0 < len(tokens) < self._longest:
            raise ValueError(
                f"The prompt (length {len(tokens)}) is empty, or not below the maximum model length of {self._longest}"
            )
        return tokens

    def _start(self, prompt: list[int], params: SamplingParams) -> list[Sequence]:
        """A draw follows from the seed, the prompt and how often these weights had it, so a resumed run repeats it."""
        if self._drawn_at != self._model.revision:
            self._drawn, self._drawn_at = collections.Counter(), self._model.revision
        ends = [] if params.ignore_eos else [self._tokenizer.eos_token_id, *self._model.end_tokens]
        ends = [token for token in (*ends, *(params.stop_token_ids or ())) if token is not None]
        sequences = []
        for index in range(params.n):
            self._drawn[tuple(prompt)] += 1
            key = (self._seed, self._drawn[tuple(prompt)]) if params.seed is None else (params.seed + index, 0)
            draws = numpy.random.default_rng([*(each % 2**63 for each in key), zlib.crc32(repr(prompt).encode())])
            length, end = min(params.max_tokens or self._longest, self._longest - len(prompt)), None
            if self._log and self._log.has_made_up_models:
                changes.note(f"The engine ended each completion after at most {_SHORT[1]} tokens.")
                is_greedy = not params.temperature
                short = max(
                    _SHORT[0] if is_greedy else int(draws.integers(*_SHORT, endpoint=True)), params.min_tokens + 1
                )
                length, end = (short, next(iter(ends), None)) if short <= length else (length, None)
            sequences.append(Sequence(prompt, params, draws, length, end, {*ends}))
        return sequences

    def _replay(self, sequence: Sequence) -> bool:
        if recorded := self._log and self._log.recorded(
            sequence.prompt, rank_and_world_size()[0], self._tokenizer.pad_token_id
        ):
            sequence.tokens, sequence.sampled = list(recorded.tokens), recorded.sampled
            sequence.reported = [
                {token: (told, 1)} for token, told in zip(recorded.tokens, recorded.reported, strict=False)
            ]
        return bool(recorded)

    def _record(self, sequences: list[Sequence]) -> None:
        rank, size = rank_and_world_size()[0], self._tensor_parallel_size
        if not self._log or (self._is_in_rank and rank % size):
            return
        completions = [
            Completion(each.prompt, each.tokens, each.sampled, [next(iter(told.values()))[0] for told in each.reported])
            for each in sequences
        ]
        is_in_rank = self._is_in_rank or ("RANK" in os.environ and self._share)
        self._log.add(
            list(range(rank, rank + (size if self._is_in_rank else 1))) if is_in_rank else [],
            completions=completions,
            weights=self._log.store_weights(self._model.sketches()),
            first_weights=self._first_weights,
            origins=dict(self._model.origins),
            engine_place=self._place,
        )

    def _output(self, index: int, sequence: Sequence) -> CompletionOutput:
        params, tokens = sequence.params, list(sequence.tokens)
        text = (
            self._tokenizer.decode(tokens, skip_special_tokens=params.skip_special_tokens) if params.detokenize else ""
        )
        stops = [params.stop] if isinstance(params.stop, str) else params.stop or ()
        if stop := min((each for each in stops if each in text), key=text.index, default=None):
            tokens = next(tokens[:n] for n in range(1, len(tokens) + 1) if stop in self._tokenizer.decode(tokens[:n]))
            text = text[: text.index(stop)] + (stop if params.include_stop_str_in_output else "")
        told = [{token: Logprob(*each) for token, each in step.items()} for step in sequence.reported[: len(tokens)]]
        total = sum(step[token].logprob for step, token in zip(told, tokens, strict=False)) if told else None
        reason = "stop" if stop or sequence.has_stopped else "length"
        return CompletionOutput(index, text, tokens, total, told or None, reason, stop)
