"""TRL's GRPO and RLOO, which sample completions from the policy and score them with a function."""

from __future__ import annotations

import zlib
from typing import Any

from samestep.worker.compat import accepts, trl_api
from samestep.worker.refusals import Unsupported
from samestep.worker.run import Run
from samestep.worker.trainers import ppo

GENERATIONS = 2
COMPLETION_LENGTH = 5


def build_grpo(run: Run) -> Any:
    return _build(run, "GRPO")


def build_rloo(run: Run) -> Any:
    if not accepts(trl_api.trainer_classes("RLOO")[0].__init__, "reward_funcs"):
        return ppo.build_looping(run, "RLOO", rloo_k=GENERATIONS)  # it began as a variant of PPO's loop
    return _build(run, "RLOO")


def _build(run: Run, name: str) -> Any:
    trainer_class, config_class = trl_api.trainer_classes(name)
    if run.job.batch_size % GENERATIONS:
        raise Unsupported(f"{name} needs a batch_size that divides into groups of {GENERATIONS} completions")
    if run.evaluation("prompts"):
        raise Unsupported(f"evaluation in {name} samples too, which would change the draws of the next step")
    arguments = run.arguments(
        config_class,
        num_generations=GENERATIONS,
        max_completion_length=COMPLETION_LENGTH,
        beta=0.04,  # above zero, so that there is a reference model
        top_k=0,
        learning_rate=0.01,
    )
    run.tokenizer.padding_side = "left"
    run.use_keyed_sampling()
    # Early releases sample per micro-batch. BNPO and the entropy mask are defined per micro-batch.
    is_per_step = (
        hasattr(arguments, "steps_per_generation")
        and getattr(arguments, "loss_type", None) != "bnpo"
        and getattr(arguments, "top_entropy_quantile", 1.0) == 1.0
    )
    run.equals("full_batch" if is_per_step else "same_ranks")
    return run.with_momentum(trainer_class)(
        args=arguments,
        model=run.policy_argument(),
        reward_funcs=_score,
        train_dataset=run.dataset("prompts", rows_per_step=run.job.batch_size // GENERATIONS),
        processing_class=run.tokenizer,
        peft_config=run.peft_config(),
    )


def _score(completions: list[str], **_: Any) -> list[float]:
    """Differs between any two completions, so that every group has an advantage and gives a gradient."""
    return [zlib.crc32(completion.encode()) / 2**32 for completion in completions]
