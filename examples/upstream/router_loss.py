"""transformers 5.27.1: the Trainer counts a router's loss once for each rank. Runs on the CPU.

With `average_tokens_across_devices`, the default, the whole loss is multiplied by the world size, although only its
token term was divided by the tokens of all ranks. Both ranks get the same row here, so their routing is the same.

    torchrun --nproc-per-node 2 router_loss.py
"""

from tempfile import TemporaryDirectory

import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM, Trainer, TrainingArguments

torch.manual_seed(0)
config = Qwen3MoeConfig(
    vocab_size=64,
    hidden_size=32,
    intermediate_size=32,
    num_hidden_layers=1,
    num_attention_heads=4,
    moe_intermediate_size=32,
    num_experts=4,
    num_experts_per_tok=2,
    output_router_logits=True,
    router_aux_loss_coef=0.5,
)
model = Qwen3MoeForCausalLM(config)
ids = torch.randint(64, (1, 8))
output = model(input_ids=ids, labels=ids)
expected = config.router_aux_loss_coef * output.aux_loss.item()
token_term = output.loss.item() - expected

with TemporaryDirectory() as folder:
    args = TrainingArguments(folder, use_cpu=True, max_steps=1, per_device_train_batch_size=1, save_strategy="no")
    loss = Trainer(model, args, train_dataset=[{"input_ids": ids[0], "labels": ids[0]}] * 8).train().training_loss
if args.process_index == 0:
    print(f"the router's term of the loss: expected {expected:.4f}, actual {loss - token_term:.4f}")
