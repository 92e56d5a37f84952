"""transformers 5.27.1: under Ulysses, micro-batches weigh the same, however many tokens they have. Needs 2 GPUs.

The Trainer turns `num_items_in_batch` off, and takes the mean of the micro-batches' means. Without Ulysses, it takes
the mean over all tokens of the step.

    torchrun --nproc-per-node 2 ulysses_accumulation.py
"""

from tempfile import TemporaryDirectory

import torch
from accelerate import ParallelismConfig
from accelerate.utils import DeepSpeedSequenceParallelConfig
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=64,
    hidden_size=32,
    intermediate_size=32,
    num_hidden_layers=1,
    num_attention_heads=4,
    initializer_range=0.5,
    use_cache=False,
)
model = LlamaForCausalLM(config)
ids = torch.randint(64, (2, 16))
labels = ids.clone()
labels[0, :14] = -100  # The first row has 2 targets, and the second has 15.
expected = model(input_ids=ids, labels=labels).loss.item()
mean_of_means = sum(model(input_ids=ids[[row]], labels=labels[[row]]).loss.item() for row in range(2)) / 2

ulysses = DeepSpeedSequenceParallelConfig(sp_seq_length_is_variable=True, sp_attn_implementation="sdpa")
zero = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 50_000},
}
rows = [{"input_ids": ids[row], "labels": labels[row], "position_ids": torch.arange(16)} for row in range(2)]
with TemporaryDirectory() as folder:
    args = TrainingArguments(
        folder,
        max_steps=1,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        save_strategy="no",
        deepspeed=zero,
        parallelism_config=ParallelismConfig(sp_backend="deepspeed", sp_size=2, sp_handler=ulysses),
    )
    actual = Trainer(model, args, train_dataset=rows).train().training_loss
if args.process_index == 0:
    print(f"loss: expected {expected:.4f}, actual {actual:.4f} (the mean of the rows' means is {mean_of_means:.4f})")
