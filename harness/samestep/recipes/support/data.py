"""A tokenizer and rows of made-up words. The same seed gives the same rows in every stack."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

import datasets
import tokenizers
import transformers

from samestep.records.tokens import BOS, EOS, PAD, UNKNOWN, row_mark
from samestep.worker.refusals import Misconfigured

VOCABULARY = ["<pad>", "<s>", "</s>", "<unk>", *(f"w{index}" for index in range(124))]
_IDS = {word: index for index, word in enumerate(VOCABULARY)}
#: A multimodal model has this many further ids, for the tokens that stand for images and mark their ends.
SPARE_TOKENS = 32
#: The prompt ends with the unknown token, and only the answer is marked as the assistant's.
CHAT_TEMPLATE = (
    "{% for turn in messages %}{% if turn.role == 'assistant' %}"
    "{% generation %}{{ turn.content }} </s>{% endgeneration %}"
    "{% else %}{{ turn.content }} <unk>{% endif %}{% endfor %}"
)


def make_tokenizer() -> Any:
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(_IDS, VOCABULARY[UNKNOWN]))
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


class _Writer:
    def __init__(self, seed: int, ragged: bool, stretch: int) -> None:
        self.chance = random.Random(seed)
        self._ragged, self._stretch = ragged, stretch

    def ids(self, longest: int) -> list[int]:
        # Lengths vary, or a mean of means would equal the mean over tokens and hide a wrong normalisation.
        length = self.chance.randint(3, longest * self._stretch) if self._ragged else longest * self._stretch
        return [self.chance.randrange(UNKNOWN + 1, len(VOCABULARY)) for _ in range(length)]

    def words(self, longest: int, *columns: str) -> dict[str, Any]:
        return {column: "".join(f" {VOCABULARY[token]}" for token in self.ids(longest)) for column in columns}

    def chat(self) -> dict[str, Any]:
        return {"messages": [{"role": role, **self.words(10, "content")} for role in ("user", "assistant")]}

    def masked_turns(self) -> dict[str, Any]:
        prompt, answer = self.ids(10), self.ids(10)
        return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


_ROW_MAKERS: dict[str, Callable[[_Writer], dict[str, Any]]] = {
    "tokens": lambda write: {"input_ids": write.ids(20)},
    # Ends with the end token, which only some releases of TRL would add.
    "text": lambda write: {"text": f"{write.words(20, 'text')['text']} {VOCABULARY[EOS]}"},
    "chat": _Writer.chat,
    "masked_turns": _Writer.masked_turns,
    "prompts": lambda write: write.words(10, "prompt"),
    "pairs": lambda write: write.words(20, "chosen", "rejected"),
    "preference": lambda write: write.words(10, "prompt", "chosen", "rejected"),
    "labelled": lambda write: {**write.words(10, "prompt", "completion"), "label": write.chance.random() < 0.5},
}


def make_rows(kind: str, rows: int, seed: int, *, ragged: bool = True, stretch: int = 1) -> list[dict[str, Any]]:
    if kind not in _ROW_MAKERS:
        raise Misconfigured(f"there is no dataset of the kind {kind!r} (valid: {', '.join(_ROW_MAKERS)})")
    writer = _Writer(seed, ragged, stretch)
    return [_ROW_MAKERS[kind](writer) for _ in range(rows)]


def as_dataset(rows: list[dict[str, Any]]) -> Any:
    datasets.disable_progress_bar()
    return datasets.Dataset.from_list(rows)


def marks_of(row: dict[str, Any]) -> list[str]:
    """The mark of each text with which this row can begin when it reaches the model."""
    if "input_ids" in row:
        return [row_mark(row["input_ids"])]
    texts = (
        [row["prompt"]] if "prompt" in row else [row["messages"][0]["content"]] if "messages" in row else row.values()
    )
    return [row_mark(map(_IDS.__getitem__, text.split())) for text in texts]
