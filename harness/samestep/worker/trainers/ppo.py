"""TRL's proximal policy optimization, in its Trainer form."""

from __future__ import annotations

from typing import Any

from samestep.worker.compat import construct, trl_api
from samestep.worker.run import Run
from samestep.worker.sampling import use_keyed_sampling

RESPONSE_LENGTH = 4


def build(run: Run) -> Any:
    trainer_class, config_class = trl_api.trainer_classes(
        "PPOv2" if trl_api.find_class("PPOv2Config", "ppo") else "PPO"
    )
    arguments = run.arguments(
        config_class,
        total_episodes=run.job.batch_size * run.job.steps,
        local_rollout_forward_batch_size=run.job.batch_size,
        response_length=RESPONSE_LENGTH,
        num_ppo_epochs=1,
        num_sample_generations=0,
        # Whitened advantages give far larger gradients than the offline losses do.
        learning_rate=0.01,
    )
    run.tokenizer.padding_side = "left"
    prompts = run.dataset("tokens")
    parts = {
        "args": arguments,
        "model": run.load_model(),
        "ref_model": run.reference_model(also_with_adapter=True),
        "reward_model": run.load_model("reward"),
        "value_model": run.load_model("value"),
        "train_dataset": prompts,
        "eval_dataset": prompts,
        "processing_class": run.tokenizer,
    }
    if adapter := run.peft_config():
        import peft

        parts["model"] = peft.get_peft_model(parts["model"], adapter)
    use_keyed_sampling(run)
    # Advantages are whitened within each rank, so no single process computes the same.
    run.equals("same_ranks")
    return construct(run.with_momentum(trainer_class), parts, trl_api.PPO_RENAMES)
