"""TRL's proximal policy optimization."""

from __future__ import annotations

from typing import Any

from samestep.recipes.support.run import Run
from samestep.worker.compat import construct, trl_api

RESPONSE_LENGTH = 4


def build(run: Run) -> Any:
    return build_looping(run, "PPO")


def build_looping(run: Run, name: str, **defaults: Any) -> Any:
    """Build one of the trainers that sample, score and step in a loop of their own."""
    trainer_class, config_class = trl_api.trainer_classes(name)
    run.tokenizer.padding_side = "left"
    run.use_keyed_sampling()
    # Advantages are whitened over a rank's own rows, so no single process computes the same.
    run.equals("same_ranks")
    if trl_api.leaves_loop_to_user(trainer_class):
        from samestep.recipes._stepped_ppo import SteppedPPO  # it imports TRL, which is optional

        loop = SteppedPPO(run, RESPONSE_LENGTH)
        run.states_losses_of = loop.trainer.accelerator
        return loop
    arguments = run.arguments(
        config_class,
        total_episodes=run.job.batch_size * run.job.steps,
        local_rollout_forward_batch_size=run.job.batch_size,
        response_length=RESPONSE_LENGTH,
        num_ppo_epochs=1,
        num_sample_generations=0,
        **defaults,
    )
    prompts = run.dataset("tokens")
    parts = {
        "args": arguments,
        "model": run.with_adapter(run.load_model()),
        # Without a reference model, PPO switches the adapter off through an attribute that DDP's wrapper hides.
        "ref_model": run.reference_model(also_with_adapter=True),
        "reward_model": run.load_model("reward"),
        "train_dataset": prompts,
        "eval_dataset": prompts,
        "processing_class": run.tokenizer,
    }
    if trl_api.takes_value_model(trainer_class):
        parts["value_model"] = run.load_model("value")
    trainer = construct(trainer_class, parts, trl_api.PPO_RENAMES)
    run.states_losses_of = trainer.accelerator
    return trainer
