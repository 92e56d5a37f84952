"""transformers' Trainer trains a tiny Llama with accumulation and warm-up."""

import torch
from accelerate.utils import set_seed
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

set_seed(0)
rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(0, 64, (64, 12))]
config = LlamaConfig(
    vocab_size=64,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
)
arguments = TrainingArguments(
    output_dir="output",
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    num_train_epochs=2,
    learning_rate=1e-3,
    warmup_steps=2,
    logging_steps=2,
    ddp_find_unused_parameters=False,
    report_to="none",
)
trainer = Trainer(model=LlamaForCausalLM(config), args=arguments, train_dataset=rows)
trainer.train()
trainer.save_model()
