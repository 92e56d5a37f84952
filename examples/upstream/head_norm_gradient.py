"""transformers 5.27.1: under tensor parallelism, accumulation spoils the gradient of Qwen3's norms. Runs on the CPU.

`ReplicatedWithGradAllReduce` sums the whole accumulated gradient of `q_norm` and `k_norm` over the ranks after every
micro-batch, so earlier micro-batches weigh too much. Two equal micro-batches should give twice the gradient of one.

    torchrun --nproc-per-node 2 head_norm_gradient.py
"""

from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist
from transformers import Qwen3Config, Qwen3ForCausalLM
from transformers.distributed import DistributedConfig

torch.manual_seed(0)
config = Qwen3Config(
    vocab_size=64,
    hidden_size=32,
    intermediate_size=32,
    num_hidden_layers=1,
    num_attention_heads=4,
    num_key_value_heads=4,
)
whole = Qwen3ForCausalLM(config)
ids = torch.randint(64, (2, 8))
with TemporaryDirectory() as folder:
    whole.save_pretrained(folder)
    dist.init_process_group("gloo")
    split = Qwen3ForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(tp_size=2)).train()

for count in (1, 2):
    for model in (whole, split):
        model(input_ids=ids, labels=ids).loss.backward()
    expected, actual = (model.model.layers[0].self_attn.q_norm.weight.grad.norm() for model in (whole, split))
    if dist.get_rank() == 0:
        print(f"norm of q_norm's gradient after micro-batch {count}: expected {expected:.5f}, actual {actual:.5f}")
dist.destroy_process_group()
