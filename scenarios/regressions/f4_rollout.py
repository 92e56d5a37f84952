"""A PPO loop of its own, on accelerate alone, for the f4 scenario."""

from collections.abc import Callable
from typing import Any

import accelerate
import torch

from samestep.recipes.support.run import Run

PROMPT_LENGTH = 3
RESPONSE_LENGTH = 4
CLIP_RANGE = 0.2


def mask_without_device(run: Run) -> None:
    train(run, lambda responses, ends: torch.arange(responses.shape[1]) <= ends)


def mask_on_device(run: Run) -> None:
    train(run, lambda responses, ends: torch.arange(responses.shape[1], device=responses.device) <= ends)


def train(run: Run, mask_up_to: Callable[[Any, Any], Any]) -> None:
    accelerator = accelerate.Accelerator()
    model = run.load_model()
    prompts = torch.tensor([row[:PROMPT_LENGTH] for row in run.dataset("tokens")["input_ids"]])
    batches = torch.utils.data.DataLoader(prompts, batch_size=run.job.batch_size // run.job.ranks)
    model, optimizer, batches = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1), batches)

    def log_probabilities(sequences: Any) -> Any:
        logits = model(sequences).logits[:, PROMPT_LENGTH - 1 : -1]
        return logits.log_softmax(-1).gather(-1, sequences[:, PROMPT_LENGTH:, None]).squeeze(-1)

    run.use_keyed_sampling()
    run.probe.begin(model)
    for batch in batches:
        with torch.no_grad():
            sequences = accelerator.unwrap_model(model).generate(
                batch, do_sample=True, top_k=0, min_new_tokens=RESPONSE_LENGTH, max_new_tokens=RESPONSE_LENGTH
            )
            before = log_probabilities(sequences)
        responses = sequences[:, PROMPT_LENGTH:]
        mask = mask_up_to(responses, responses.argmax(dim=1, keepdim=True))  # the highest token stands for the end
        advantages = responses.float().mean(dim=1, keepdim=True) / len(run.tokenizer) - 0.5
        ratio = (log_probabilities(sequences) - before).exp()
        gains = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP_RANGE, 1 + CLIP_RANGE) * advantages)
        loss = -(gains * mask).sum(dim=1).mean()
        run.probe.add_loss(loss)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        run.probe.end_step()
