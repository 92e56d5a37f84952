"""Supervised fine-tuning with TRL. It takes a model and a dataset, and then any of SFTConfig's options."""

import sys

from datasets import load_dataset
from transformers import HfArgumentParser
from trl import SFTConfig, SFTTrainer

model, dataset, *options = sys.argv[1:]
(config,) = HfArgumentParser(SFTConfig).parse_args_into_dataclasses(options)
trainer = SFTTrainer(model, args=config, train_dataset=load_dataset(dataset, split="train"))
trainer.train()
trainer.save_model()
