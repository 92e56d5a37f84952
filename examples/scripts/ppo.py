"""PPO with TRL 1.12. It takes a model and a dataset, and then any of PPOConfig's options."""

import sys

from datasets import load_dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, HfArgumentParser
from trl.experimental.ppo import PPOConfig, PPOTrainer

name, dataset, *options = sys.argv[1:]
(config,) = HfArgumentParser(PPOConfig).parse_args_into_dataclasses(options)
tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
prompts = load_dataset(dataset, split="train")
prompts = prompts.map(lambda row: {"input_ids": tokenizer(row["prompt"])["input_ids"]}, remove_columns=["prompt"])
policy, reference = (AutoModelForCausalLM.from_pretrained(name) for _ in range(2))
reward, value = (AutoModelForSequenceClassification.from_pretrained(name, num_labels=1) for _ in range(2))
trainer = PPOTrainer(
    config, tokenizer, policy, reference, reward, prompts, value, eval_dataset=prompts.select(range(8))
)
trainer.train()
trainer.save_model(config.output_dir)
