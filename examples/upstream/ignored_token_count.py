"""transformers 5.27.1: BART's loss is multiplied by the accumulation and by the world size. Runs on the CPU.

Its `forward` takes any keyword, so the Trainer thinks that it divides by `num_items_in_batch`, which it ignores.
One process shows the accumulation. Start it with `torchrun --nproc-per-node 2` to see the world size as well.

    python ignored_token_count.py
"""

from tempfile import TemporaryDirectory

import torch
from transformers import BartConfig, BartForCausalLM, Trainer, TrainingArguments

torch.manual_seed(0)
model = BartForCausalLM(BartConfig(vocab_size=64, d_model=32, decoder_layers=1, decoder_ffn_dim=32, dropout=0.0))
ids = torch.randint(3, 64, (1, 8))
expected = model(input_ids=ids, labels=ids).loss.item()

with TemporaryDirectory() as folder:
    args = TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=1,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=4,
        save_strategy="no",
    )
    actual = Trainer(model, args, train_dataset=[{"input_ids": ids[0], "labels": ids[0]}] * 64).train().training_loss
if args.process_index == 0:
    print(f"loss with 4 micro-batches and a world size of {args.world_size}:", end=" ")
    print(f"expected {expected:.4f}, actual {actual:.4f} ({actual / expected:.2f} times)")
