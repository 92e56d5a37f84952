"""What GRPO and RLOO share: both sample completions from the policy and score them with a function."""

from __future__ import annotations

import zlib
from typing import Any

from samestep.recipes.support.run import Run
from samestep.worker.compat import trl_api
from samestep.worker.refusals import Unsupported

GENERATIONS = 2
COMPLETION_LENGTH = 5
#: The engine ends most completions before this.
ENGINE_LENGTH = 12
_ENGINES: dict[str, dict[str, Any]] = {
    "transformers": {},
    "vllm": {"use_vllm": True, "vllm_mode": "colocate"},
    "vllm-server": {"use_vllm": True, "vllm_mode": "server"},
}


def build(run: Run, name: str) -> Any:
    trainer_class, config_class = trl_api.trainer_classes(name)
    if run.job.batch_size % GENERATIONS:
        raise Unsupported(f"{name} needs a batch_size that divides into groups of {GENERATIONS} completions")
    if run.evaluation("prompts"):
        raise Unsupported(f"evaluation in {name} samples too, so one process would evaluate other completions")
    arguments = run.arguments(
        config_class,
        num_generations=GENERATIONS,
        max_completion_length=COMPLETION_LENGTH if run.job.generation == "transformers" else ENGINE_LENGTH,
        beta=0.04,  # above zero, so that there is a reference model
        top_k=0,
        **_ENGINES[run.job.generation],
    )
    run.tokenizer.padding_side = "left"
    run.use_keyed_sampling()
    if run.job.generation != "transformers":
        run.model_folder()  # the engine reads the tokenizer beside the checkpoint
    # A router's balance is defined per micro-batch.
    is_per_step = trl_api.samples_per_step(arguments) and trl_api.is_mean_over_step(arguments) and not run.has_router
    # Samples that outlast a step are shuffled within each rank, so other ranks would put them into other steps.
    steps = getattr(arguments, "steps_per_generation", run.job.grad_accum) / run.job.grad_accum
    run.equals("full_batch" if is_per_step and steps == 1 else "same_ranks")
    if is_per_step and steps.is_integer() and getattr(arguments, "num_iterations", 1) == 1:
        run.shares_samples(int(steps))
    return trainer_class(
        args=arguments,
        model=run.policy_argument(),
        reward_funcs=_score,
        train_dataset=run.dataset("prompts", rows_per_step=run.job.rows_per_step // GENERATIONS),
        processing_class=run.tokenizer,
        peft_config=run.peft_config(),
    )


def _score(completions: list[str], **_: Any) -> list[float]:
    """Give any two completions different scores, so that every group has an advantage and gives a gradient."""
    return [zlib.crc32(completion.encode()) / 2**32 for completion in completions]
