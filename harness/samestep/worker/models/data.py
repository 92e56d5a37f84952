"""A tokenizer and rows of made-up words. The same seed gives the same rows in every stack."""

from __future__ import annotations

import random
import re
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


def row_texts(tokens: list[int]) -> list[str]:
    """One row, or those that were packed into it. Each of those goes up to an end token."""
    text = " ".join(str(token) for token in tokens if token != PAD)
    return re.split(rf"(?<=\b{EOS}) (?!{EOS}\b)", text)


def row_tokens(text: str) -> list[int]:
    return [int(token) for token in text.split()]


class _Writer:
    def __init__(self, seed: int, ragged: bool) -> None:
        self.chance = random.Random(seed)
        self._ragged = ragged

    def ids(self, longest: int) -> list[int]:
        # Lengths vary, or a mean of means would equal the mean over tokens and hide a wrong normalisation.
        length = self.chance.randint(3, longest) if self._ragged else longest
        return [self.chance.randrange(UNKNOWN + 1, len(VOCABULARY)) for _ in range(length)]

    def words(self, longest: int, *columns: str) -> dict[str, Any]:
        return {column: "".join(f" {VOCABULARY[token]}" for token in self.ids(longest)) for column in columns}


_ROW_MAKERS: dict[str, Callable[[_Writer], dict[str, Any]]] = {
    "tokens": lambda write: {"input_ids": write.ids(20)},
    # Ends with the end token, which only some releases of TRL would add.
    "text": lambda write: {"text": f"{write.words(20, 'text')['text']} {VOCABULARY[EOS]}"},
    "prompts": lambda write: write.words(10, "prompt"),
    "pairs": lambda write: write.words(20, "chosen", "rejected"),
    "preference": lambda write: write.words(10, "prompt", "chosen", "rejected"),
    "labelled": lambda write: {**write.words(10, "prompt", "completion"), "label": write.chance.random() < 0.5},
}


def make_dataset(kind: str, rows: int, seed: int, *, ragged: bool = True) -> Any:
    if kind not in _ROW_MAKERS:
        raise Misconfigured(f"there is no dataset of the kind {kind!r} (valid: {', '.join(_ROW_MAKERS)})")
    writer = _Writer(seed, ragged)
    datasets.disable_progress_bar()
    return datasets.Dataset.from_list([_ROW_MAKERS[kind](writer) for _ in range(rows)])
