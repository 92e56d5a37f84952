"""One step of each loss as a textbook has it: row by row, on the CPU, without padding or a library's loss."""

from __future__ import annotations

from typing import Any

import torch

from samestep.recipes.support.run import Run
from samestep.records.tokens import BOS, UNKNOWN
from samestep.worker.refusals import Unsupported

DEFAULT_BETA = 0.1


def take_step(run: Run) -> None:
    """Take one step on the token rows that the run under test trained on."""
    rows, model = run.job.task_input["rows"], run.with_adapter(run.load_model())
    optimizer = torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.0)
    run.probe.begin(model)
    (_preference_loss(run, model, rows) if run.job.trainer == "dpo" else _next_token_loss(model, rows)).backward()
    optimizer.step()


def _log_likelihood(model: Any, tokens: list[int], start: int) -> Any:
    """Return the log-likelihood of the tokens from `start` on, each given those before it."""
    logits = model(input_ids=torch.tensor([tokens])).logits[0]
    return logits.log_softmax(-1)[range(start - 1, len(tokens) - 1), tokens[start:]].sum()


def _next_token_loss(model: Any, rows: list[list[int]]) -> Any:
    return -sum(_log_likelihood(model, row, 1) for row in rows) / sum(len(row) - 1 for row in rows)


def _preference_loss(run: Run, model: Any, rows: list[list[int]]) -> Any:
    beta = run.job.trainer_args.get("beta", DEFAULT_BETA)
    # Releases differ in the start and end tokens that they add.
    by_words = {tuple(token for token in row if token > UNKNOWN): row for row in rows}
    losses = []
    for pair in run.dataset("preference"):
        prompt = run.tokenizer.encode(pair["prompt"])
        both = [by_words.get((*prompt, *run.tokenizer.encode(pair[side]))) for side in ("chosen", "rejected")]
        ratios = []
        for row in filter(None, both):
            likelihood = _log_likelihood(model, row, len(prompt) + (row[0] == BOS))
            ratios.append(likelihood - likelihood.detach())  # before the first step, the reference is the policy
        if len(ratios) == 2:
            losses.append(-torch.nn.functional.logsigmoid(beta * (ratios[0] - ratios[1])))
    if 2 * len(losses) != len(rows):
        raise Unsupported("the trainer's rows are not the dataset's prompts followed by their answers")
    return sum(losses) / len(losses)
