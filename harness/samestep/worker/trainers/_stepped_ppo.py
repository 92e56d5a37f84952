"""A PPO trainer that takes a model with a value head, and leaves the `generate` and `step` loop to its user."""

from __future__ import annotations

from typing import Any

import accelerate
import torch
import trl

from samestep.worker.compat import accelerate_api, transformers_api
from samestep.worker.models import data
from samestep.worker.run import MOMENTUM, Run


class SteppedPPO:
    """The loop that a user of that trainer writes, which reports to the recorder by itself."""

    def __init__(self, run: Run, learning_rate: float, response_length: int) -> None:
        job = run.job
        self._run = run
        self._response_length = response_length
        accelerate.Accelerator()  # sets up the process group and the current device, as training arguments would
        pinned = {
            "batch_size": job.batch_size // job.layout.data_parallel_size,
            "mini_batch_size": job.micro_batch_size,
            "gradient_accumulation_steps": job.grad_accum,
            "ppo_epochs": 1,
            "seed": job.seed,
        }
        config = transformers_api.make_config(trl.PPOConfig, pinned, job.trainer_args)
        model = _with_value_head(run.with_adapter(run.load_model()))
        reference = run.reference_model()
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.trainer = trl.PPOTrainer(
            config=config,
            model=model,
            ref_model=None if reference is None else _with_value_head(reference),
            tokenizer=run.tokenizer,
            dataset=run.dataset("tokens"),
            optimizer=torch.optim.SGD(trainable, lr=learning_rate, momentum=MOMENTUM),
            data_collator=lambda rows: {"input_ids": [torch.tensor(row["input_ids"]) for row in rows]},
        )

    def train(self) -> None:
        trainer, probe = self.trainer, self._run.probe
        accelerator = trainer.accelerator
        accelerate_api.start_loss_scale_low(accelerator)
        backward = accelerator.backward

        def observed_backward(loss: Any) -> None:
            share = loss / accelerator.gradient_accumulation_steps
            probe.add_loss(share)
            probe.add_local_gradient(share, accelerate_api.loss_scale(accelerator))
            backward(loss)

        accelerator.backward = observed_backward
        probe.begin(trainer.model, reference=trainer.ref_model)
        sampling = {"do_sample": True, "top_k": 0, "pad_token_id": data.PAD, "eos_token_id": data.UNKNOWN}
        lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), self._response_length)
        for batch in trainer.dataloader:
            queries = batch["input_ids"]
            responses = trainer.generate(queries, batch_size=len(queries), return_prompt=False, **sampling, **lengths)
            scores = [response.float().mean() / len(data.VOCABULARY) for response in responses]
            trainer.step(queries, responses, scores)
            probe.end_step()


def _with_value_head(model: Any) -> Any:
    if isinstance(model, trl.AutoModelForCausalLMWithValueHead):
        return model
    return trl.AutoModelForCausalLMWithValueHead.from_pretrained(model, summary_dropout_prob=0.0)
