"""A PPO trainer that takes a model with a value head, and leaves the `generate` and `step` loop to its user."""

from __future__ import annotations

from typing import Any

import accelerate
import torch
import trl

from samestep.recipes.support import data
from samestep.recipes.support.run import LEARNING_RATE, Run
from samestep.records.tokens import PAD, UNKNOWN
from samestep.worker.compat import accelerate_api, transformers_api


class SteppedPPO:
    """The loop that a user of that trainer writes."""

    def __init__(self, run: Run, response_length: int) -> None:
        job = run.job
        self._response_length = response_length
        accelerate.Accelerator()  # sets up the process group and the current device, as training arguments would
        pinned = {
            "batch_size": job.batch_size // job.layout.data_parallel_size,
            "mini_batch_size": job.micro_batch_size,
            "gradient_accumulation_steps": job.grad_accum,
            "ppo_epochs": 1,
            "seed": job.seed,
            "learning_rate": LEARNING_RATE,
        }
        config = transformers_api.make_config(trl.PPOConfig, pinned, job.trainer_args)
        model = _with_value_head(run.with_adapter(run.load_model()))
        reference = run.reference_model()
        self.trainer = trl.PPOTrainer(
            config=config,
            model=model,
            ref_model=None if reference is None else _with_value_head(reference),
            tokenizer=run.tokenizer,
            dataset=run.dataset("tokens"),
            data_collator=lambda rows: {"input_ids": [torch.tensor(row["input_ids"]) for row in rows]},
        )

    def train(self) -> None:
        trainer = self.trainer
        accelerate_api.start_loss_scale_low(trainer.accelerator)
        sampling = {"do_sample": True, "top_k": 0, "pad_token_id": PAD, "eos_token_id": UNKNOWN}
        lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), self._response_length)
        for batch in trainer.dataloader:
            queries = batch["input_ids"]
            responses = trainer.generate(queries, batch_size=len(queries), return_prompt=False, **sampling, **lengths)
            scores = [response.float().mean() / len(data.VOCABULARY) for response in responses]
            trainer.step(queries, responses, scores)


def _with_value_head(model: Any) -> Any:
    if isinstance(model, trl.AutoModelForCausalLMWithValueHead):
        return model
    return trl.AutoModelForCausalLMWithValueHead.from_pretrained(model, summary_dropout_prob=0.0)
