"""A tokenizer and rows of made-up words. The same seed gives the same rows in every stack."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

import datasets
import tokenizers
import transformers

from samestep.worker.refusals import Misconfigured

PAD, BOS, EOS, UNKNOWN = range(4)
VOCABULARY = ["<pad>", "<s>", "</s>", "<unk>", *(f"w{index}" for index in range(124))]


def make_tokenizer() -> Any:
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: index for index, word in enumerate(VOCABULARY)}, VOCABULARY[UNKNOWN])
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token=VOCABULARY[PAD],
        bos_token=VOCABULARY[BOS],
        eos_token=VOCABULARY[EOS],
        unk_token=VOCABULARY[UNKNOWN],
        model_input_names=["input_ids", "attention_mask"],
        model_max_length=256,
    )


def _ids(chance: random.Random, longest: int) -> list[int]:
    # Lengths vary, or a mean of means would equal the mean over tokens and hide a wrong normalisation.
    return [chance.randrange(UNKNOWN + 1, len(VOCABULARY)) for _ in range(chance.randint(3, longest))]


def _words(chance: random.Random, longest: int) -> str:
    return "".join(f" {VOCABULARY[token]}" for token in _ids(chance, longest))


_ROW_MAKERS: dict[str, Callable[[random.Random], dict[str, Any]]] = {
    "tokens": lambda chance: {"input_ids": _ids(chance, 20)},
    # Ends with the end token, which only some releases of TRL would add.
    "text": lambda chance: {"text": f"{_words(chance, 20)} {VOCABULARY[EOS]}"},
    "pairs": lambda chance: {column: _words(chance, 20) for column in ("chosen", "rejected")},
    "preference": lambda chance: {column: _words(chance, 10) for column in ("prompt", "chosen", "rejected")},
}


def make_dataset(kind: str, rows: int, seed: int) -> Any:
    if kind not in _ROW_MAKERS:
        raise Misconfigured(f"there is no dataset of the kind {kind!r} (valid: {', '.join(_ROW_MAKERS)})")
    chance = random.Random(seed)
    datasets.disable_progress_bar()
    return datasets.Dataset.from_list([_ROW_MAKERS[kind](chance) for _ in range(rows)])
