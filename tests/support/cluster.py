"""The models and the data of a made-up cluster, as training frameworks read them. No large model has weights."""

import base64
import json
import random
import struct
import subprocess
import sys
import zlib

import numpy
import safetensors.numpy
import uv

from support import large_model

TEMPLATE = (
    "{% for message in messages %}<s> {{ message.role }} {{ message.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<s> assistant {% endif %}"
)
AXOLOTL = {
    "base_model": "/models/8b",
    "datasets": [{"path": "/data/texts/train.jsonl", "ds_type": "json", "type": "completion"}],
    "output_dir": "/scratch/out",
    "adapter": "lora",
    "lora_r": 8,
    "lora_alpha": 16,
    "lora_target_linear": True,
    "sequence_len": 64,
    "sample_packing": True,
    "attn_implementation": "flash_attention_2",
    "micro_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "num_epochs": 1,
    "learning_rate": 2e-4,
    "bf16": "auto",
    "gradient_checkpointing": True,
}
#: Stable Diffusion 1.5. Its UNet has the default sizes of its class.
DIFFUSION = {
    "unet": {"_class_name": "UNet2DConditionModel", "cross_attention_dim": 768, "sample_size": 64},
    "vae": {
        "_class_name": "AutoencoderKL",
        "block_out_channels": [128, 256, 512, 512],
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
        "layers_per_block": 2,
    },
    "text_encoder": {
        "architectures": ["CLIPTextModel"],
        "model_type": "clip_text_model",
        "projection_dim": 768,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_attention_heads": 12,
        "num_hidden_layers": 12,
    },
}


def write(folder):
    """Writes `models`, `data` and `axolotl.yaml`."""
    data, models = folder / "data", folder / "models"
    data.mkdir()
    models.mkdir()
    large_model.write(data)
    large = (data / "model").rename(models / "8b")
    settings = json.loads((large / "tokenizer_config.json").read_text())
    _json(large / "tokenizer_config.json", settings | {"chat_template": TEMPLATE})
    _json(folder / "axolotl.yaml", AXOLOTL)
    _write_chats(data)
    _write_images(data / "images")
    _write_tiny_llama(models / "tiny")
    write_diffusion(models / "sd")


def write_diffusion(folder):
    for name, config in DIFFUSION.items():
        _json(folder / name / "config.json", config)
    _json(folder / "scheduler/scheduler_config.json", {"_class_name": "DDPMScheduler", "steps_offset": 1})
    letters = [chr(code) for code in range(33, 127)]
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    _json(folder / "tokenizer/vocab.json", {token: number for number, token in enumerate(tokens)})
    _json(folder / "tokenizer/tokenizer_config.json", {"tokenizer_class": "CLIPTokenizer", "model_max_length": 77})
    (folder / "tokenizer/merges.txt").write_text("#version: 0.2\n")
    parts = {name: ["diffusers", DIFFUSION[name]["_class_name"]] for name in ("unet", "vae")}
    parts |= {"text_encoder": ["transformers", "CLIPTextModel"], "tokenizer": ["transformers", "CLIPTokenizer"]}
    parts |= {
        "scheduler": ["diffusers", "DDPMScheduler"],
        "safety_checker": [None, None],
        "feature_extractor": [None, None],
    }
    _json(folder / "model_index.json", {"_class_name": "StableDiffusionPipeline", **parts})


def _json(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(content))


def _write_chats(data):
    pairs = map(json.loads, (data / "pairs/train.jsonl").read_text().splitlines())
    chats = [
        [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["chosen"]}] for row in pairs
    ]
    (data / "chats").mkdir()
    (data / "chats/train.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    convert = "import pyarrow.json as j, pyarrow.parquet as p\n"
    convert += "p.write_table(j.read_json('chats/train.jsonl'), 'chats.parquet')"
    run = [
        uv.find_uv_bin(),
        "run",
        "-q",
        "--no-project",
        f"--python={sys.executable}",
        "--with=pyarrow",
        "python",
        "-c",
    ]
    subprocess.run([*run, convert], cwd=data, check=True)
    answers = {"file_name": "../answers.jsonl", "columns": {"prompt": "prompt", "response": "chosen"}}
    ranked = {**answers, "ranking": True, "columns": {name: name for name in ("prompt", "chosen", "rejected")}}
    (data / "answers.jsonl").write_text((data / "pairs/train.jsonl").read_text())
    _json(data / "registry/dataset_info.json", {"answers": answers, "ranked": ranked})


def _write_images(folder):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    draw, header = random.Random(0), chunk(b"IHDR", struct.pack(">IIBBBBB", 32, 32, 8, 2, 0, 0, 0))
    for split, count in (("train", 128), ("validation", 32)):
        names = [f"class{number % 4}/{number}.png" for number in range(count)]
        for file in (folder / split / name for name in names):
            file.parent.mkdir(parents=True, exist_ok=True)
            pixels = zlib.compress(b"".join(b"\0" + draw.randbytes(96) for _ in range(32)))
            file.write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", pixels) + chunk(b"IEND", b""))
        captions = (json.dumps({"file_name": name, "text": f"a picture of {name}"}) + "\n" for name in names)
        (folder / split / "metadata.jsonl").write_text("".join(captions))


def _write_tiny_llama(folder):
    """For frameworks that build their own models and read the weights themselves."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 128256}
    _json(folder / "config.json", large_model.CONFIG | sizes | {"num_attention_heads": 4, "num_key_value_heads": 2})
    shapes = {"model.embed_tokens": (128256, 64), "lm_head": (128256, 64), "model.norm": (64,)}
    layer = {f"self_attn.{name}_proj": (rows, 64) for name, rows in zip("qkvo", (64, 32, 32, 64), strict=True)}
    layer |= {"mlp.gate_proj": (128, 64), "mlp.up_proj": (128, 64), "mlp.down_proj": (64, 128)}
    layer |= {"input_layernorm": (64,), "post_attention_layernorm": (64,)}
    shapes |= {f"model.layers.{number}.{name}": shape for number in range(2) for name, shape in layer.items()}
    draw = numpy.random.default_rng(0)
    weights = {
        f"{name}.weight": draw.normal(len(shape) == 1, 0.05, shape).astype("f") for name, shape in shapes.items()
    }
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    lines = (f"{base64.b64encode(bytes([byte])).decode()} {byte}\n" for byte in range(256))
    (folder / "tokenizer.model").write_text("".join(lines))
