"""DeepSpeed 0.20.3, transformers 5.27.1: Adafactor takes another step under ZeRO-2. Runs on the CPU.

ZeRO hands the optimizer one flat partition for each group, so no matrix is factored or scaled by itself. DeepSpeed
would refuse the optimizer, but the Trainer sets `zero_allow_untested_optimizer`, as this script does. Both ranks get
the same rows, and AdamW is the control.

    torchrun --nproc-per-node 2 flat_adafactor.py
"""

import copy
import os
from functools import partial

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
from transformers import Adafactor, LlamaConfig, LlamaForCausalLM

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Use plain gloo, and compile nothing.
deepspeed.init_distributed("gloo")
zero = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_clipping": 0.0,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 50_000},
    "zero_allow_untested_optimizer": True,
}
torch.manual_seed(0)
config = LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=4)
start = LlamaForCausalLM(config)
ids = torch.randint(64, (2, 8))


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


adafactor = partial(Adafactor, scale_parameter=False, relative_step=False)  # the Trainer's settings
for name, make in {"AdamW": torch.optim.AdamW, "Adafactor": adafactor}.items():
    plain, sharded = copy.deepcopy(start), copy.deepcopy(start)
    plain(input_ids=ids, labels=ids).loss.backward()
    make(plain.parameters(), lr=0.01).step()

    engine, *_ = deepspeed.initialize(model=sharded, optimizer=make(sharded.parameters(), lr=0.01), config=zero)
    engine.backward(engine(input_ids=ids, labels=ids).loss)
    engine.step()

    error = (weights(sharded) - weights(plain)).norm() / (weights(plain) - weights(start)).norm()
    if engine.global_rank == 0:
        print(f"relative error of {name}'s update: expected 0.000, actual {error:.3f}")
torch.distributed.destroy_process_group()
