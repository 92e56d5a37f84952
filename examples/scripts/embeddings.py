"""An embedding model with sentence-transformers. It takes a model and a dataset of pairs."""

import sys

from datasets import load_dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.losses import MultipleNegativesRankingLoss

name, dataset = sys.argv[1:]
model = SentenceTransformer(name)
pairs = load_dataset(dataset, split="train").select_columns(["prompt", "chosen"])
config = SentenceTransformerTrainingArguments("out", per_device_train_batch_size=4, save_steps=20, report_to="none")
loss = MultipleNegativesRankingLoss(model)
trainer = SentenceTransformerTrainer(model, config, pairs, loss=loss)
trainer.train()
if trainer.is_world_process_zero():
    model.save("out/final")
