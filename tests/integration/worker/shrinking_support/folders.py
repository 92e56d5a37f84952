"""Model folders without weights, and a hub cache that holds some of them."""

import json
from pathlib import Path

LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 512,
    "max_position_embeddings": 8192,
    "attention_dropout": 0.125,
    "pad_token_id": 0,
    "torch_dtype": "bfloat16",
}
#: The parameters of that model, at full size and shrunk.
FULL, SMALL = 6_983_782_400, 139_584


def write(folder, files):
    for name, content in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(content if isinstance(content, str) else json.dumps(content))
    return str(folder)


def publish(name, files, revision="main", commit="a" * 40):
    repository = Path("hub", f"models--{name.replace('/', '--')}")
    write(repository, {f"refs/{revision}": commit})
    write(repository / "snapshots" / commit, files)
    return name
