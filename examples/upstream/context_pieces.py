"""transformers 5.27.1: under context parallelism, Qwen2.5-VL weighs the pieces of a row equally. Needs 2 GPUs.

A model that takes no `num_items_in_batch` averages over each rank's piece, however many targets that has, and the
Trainer averages those means.

    torchrun --nproc-per-node 2 context_pieces.py
"""

from tempfile import TemporaryDirectory

import torch
from accelerate import ParallelismConfig
from transformers import Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration, Trainer, TrainingArguments

torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 32}
rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
text = {
    **sizes,
    "vocab_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "initializer_range": 0.5,
    "rope_parameters": rope,
}
vision = {**sizes, "depth": 1, "num_heads": 4, "out_hidden_size": 32}
model = Qwen2_5_VLForConditionalGeneration(Qwen2_5_VLConfig(text_config=text, vision_config=vision))
torch.nn.init.normal_(model.lm_head.weight)  # so that the tokens' losses differ
ids = torch.randint(64, (1, 128))
labels = ids.clone()
labels[0, 34:97] = -100

# One rank gets the middle half of the row, with 1 target. The other gets both ends, with 63.
output = model(input_ids=ids, labels=labels)
losses = torch.nn.functional.cross_entropy(output.logits[0, :-1], labels[0, 1:], reduction="none")
mean_of_means = (losses[32:96].sum() + (losses[:32].sum() + losses[96:].sum()) / 63) / 2

with TemporaryDirectory() as folder:
    args = TrainingArguments(
        folder,
        max_steps=1,
        logging_steps=1,  # Logging averages the loss over the ranks.
        per_device_train_batch_size=1,
        save_strategy="no",
        fsdp=True,
        fsdp_config={"version": 2},
        parallelism_config=ParallelismConfig(cp_size=2),
    )
    actual = Trainer(model, args, train_dataset=[{"input_ids": ids[0], "labels": labels[0]}]).train().training_loss
if args.process_index == 0:
    print(
        f"loss: expected {output.loss:.4f}, actual {actual:.4f} (the mean of the pieces' means is {mean_of_means:.4f})"
    )
