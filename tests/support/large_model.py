"""A folder with the config and the tokenizer of an 8B model, but no weights, and datasets to train it on."""

import json
import random

SPECIAL = ["<pad>", "<s>", "</s>", "<unk>"]
WORDS = [f"w{number}" for number in range(500)]
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
    "max_position_embeddings": 8192,
    "torch_dtype": "bfloat16",
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}


def write(folder):
    """Writes `model`, and the datasets `texts`, `pairs` and `prompts`."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer = {
        "version": "1.0",
        **dict.fromkeys(("truncation", "padding", "normalizer", "post_processor", "decoder")),
        "added_tokens": [{"id": id, "content": word, "special": True, **flags} for id, word in enumerate(SPECIAL)],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "unk_token": "<unk>", "vocab": {w: n for n, w in enumerate(SPECIAL + WORDS)}},
    }
    names = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), SPECIAL, strict=True))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
    draw = random.Random(0)

    def text():
        return " " + " ".join(draw.choices(WORDS, k=draw.randint(4, 30)))

    def rows(*columns):
        return "".join(json.dumps({name: text() for name in columns}) + "\n" for _ in range(256))

    files = {
        "model/config.json": json.dumps(CONFIG),
        "model/tokenizer.json": json.dumps(tokenizer),
        "model/tokenizer_config.json": json.dumps(settings | names),
        "texts/train.jsonl": rows("text"),
        "pairs/train.jsonl": rows("prompt", "chosen", "rejected"),
        "prompts/train.jsonl": rows("prompt"),
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
