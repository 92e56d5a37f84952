"""transformers 5.27.1: under `nn.DataParallel`, a batch with fewer rows than GPUs has too large a loss. Needs 2 GPUs.

The Trainer multiplies the loss by the number of GPUs, and averages it over only those that got a row.

    python short_batch.py
"""

from tempfile import TemporaryDirectory

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

assert torch.cuda.device_count() == 2, "this needs exactly 2 visible GPUs"
torch.manual_seed(0)
config = LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=4)
model = LlamaForCausalLM(config)
ids = torch.randint(64, (1, 8))
expected = model(input_ids=ids, labels=ids).loss.item()

with TemporaryDirectory() as folder:
    trainer = Trainer(model, TrainingArguments(folder))
    for count in (2, 1):
        actual = trainer.evaluate([{"input_ids": ids[0], "labels": ids[0]}] * count)["eval_loss"]
        print(f"eval_loss of a batch of {count}: expected {expected:.4f}, actual {actual:.4f}")
