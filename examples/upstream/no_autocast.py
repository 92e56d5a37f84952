"""transformers 5.27.1: under `nn.DataParallel`, the Trainer ignores `bf16=True`. Needs 2 GPUs.

The wrapped model never reaches `accelerator.prepare`, which is what turns autocast on.

    python no_autocast.py
"""

from tempfile import TemporaryDirectory

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

assert torch.cuda.device_count() == 2, "this needs exactly 2 visible GPUs"
torch.manual_seed(0)
config = LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=4)
model = LlamaForCausalLM(config)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (4, 8))]
types = set()
model.lm_head.register_forward_hook(lambda module, inputs, output: types.add(output.dtype))

with TemporaryDirectory() as folder:
    args = TrainingArguments(folder, bf16=True, max_steps=1, per_device_train_batch_size=2, save_strategy="no")
    Trainer(model, args, train_dataset=rows).train()
print("type of a linear layer's output: expected torch.bfloat16, actual", *types)
