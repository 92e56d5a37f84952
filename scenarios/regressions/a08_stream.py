"""A user's script that splits its stream by rank, although the Trainer does so too."""

from datasets.distributed import split_dataset_by_node


def split_by_hand(run):
    trainer = run.build("causal_lm")
    trainer.train_dataset = split_dataset_by_node(trainer.train_dataset, run.rank, run.job.ranks)
    return trainer
