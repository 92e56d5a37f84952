"""transformers 5.27.1: the Trainer's loss for GPT-2 is too small. Runs on the CPU.

GPT-2 has no `loss_type`, so the Trainer counts each row's first label, which the loss shifts away.

    python gpt2_token_count.py
"""

from tempfile import TemporaryDirectory

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

torch.manual_seed(0)
config = GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=4, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
model = GPT2LMHeadModel(config)
ids = torch.randint(64, (8, 4))
expected = model(input_ids=ids, labels=ids).loss.item()

with TemporaryDirectory() as folder:
    args = TrainingArguments(folder, use_cpu=True, max_steps=1, per_device_train_batch_size=8, save_strategy="no")
    actual = (
        Trainer(model, args, train_dataset=[{"input_ids": row, "labels": row} for row in ids]).train().training_loss
    )
print(f"loss on rows of 4 tokens: expected {expected:.4f}, actual {actual:.4f} ({actual / expected:.2f} times)")
