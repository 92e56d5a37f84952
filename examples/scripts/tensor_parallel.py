"""The Trainer on a model that is split over all ranks. It takes a model and a dataset, and any of its options."""

import os
import sys

from datasets import load_dataset
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
)
from transformers.distributed import DistributedConfig

name, dataset, *options = sys.argv[1:]
split = DistributedConfig(tp_size=int(os.environ["WORLD_SIZE"]))
model, tokenizer = (
    AutoModelForCausalLM.from_pretrained(name, distributed_config=split),
    AutoTokenizer.from_pretrained(name),
)
(config,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(options)
texts = load_dataset(dataset, split="train").map(lambda row: tokenizer(row["text"]), remove_columns=["text"])
Trainer(model, config, DataCollatorForLanguageModeling(tokenizer, mlm=False), texts).train()
