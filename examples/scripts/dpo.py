"""Preference tuning with TRL. It takes a model and a dataset, and then any of DPOConfig's options."""

import sys

from datasets import load_dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, HfArgumentParser
from trl import DPOConfig, DPOTrainer

model, dataset, *options = sys.argv[1:]
(config,) = HfArgumentParser(DPOConfig).parse_args_into_dataclasses(options)
trainer = DPOTrainer(
    AutoModelForCausalLM.from_pretrained(model),
    AutoModelForCausalLM.from_pretrained(model),
    args=config,
    train_dataset=load_dataset(dataset, split="train"),
    processing_class=AutoTokenizer.from_pretrained(model),
)
trainer.train()
trainer.save_model()
