"""Each of two ranks loads a model under FSDP's frugal loading and under ZeRO-3, and writes down what it got."""

import json
import os
from pathlib import Path

from samestep.worker.shrink import diversions as shrinking

shrinking.install(Path("scratch"))
shrinking.guard_memory(2**29)

import deepspeed  # noqa: E402
import torch  # noqa: E402
import transformers as hf  # noqa: E402

rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
deepspeed.init_distributed()
ZERO3 = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}


def load(vocabulary):  # each size needs a new checkpoint, which one rank writes while the other waits
    return hf.AutoModelForCausalLM.from_pretrained("big", vocab_size=vocabulary, torch_dtype=torch.float32)


def sharded(model):
    weight = model.model.layers[0].mlp.up_proj.weight
    held = weight.numel()
    with deepspeed.zero.GatheredParameters(weight):
        return {"held": held, "shape": list(weight.shape), "sum": weight.float().sum().item()}


plain = load(512)
seen = {"plain": plain.model.layers[0].mlp.up_proj.weight.sum().item()}

os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_CPU_RAM_EFFICIENT_LOADING="true")
# The loader of transformers 4 leaves weights unset on all ranks but the first, for FSDP to broadcast.
frugal = load(513).model.layers[0].mlp.up_proj.weight
seen["fsdp_loaded"] = not frugal.is_meta and frugal.sum().item() == seen["plain"]
del os.environ["ACCELERATE_USE_FSDP"]

with deepspeed.zero.Init(config_dict_or_path=ZERO3):
    built = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained("big", pad_token_id=None))
seen["own_init"] = sharded(built)

active = hf.integrations.HfDeepSpeedConfig(ZERO3)
seen["zero3"] = sharded(load(514))
Path(f"rank{rank}.json").write_text(json.dumps(seen))
