"""GRPO with one fault in its rollouts, which `params.fault` names. None of them crashes or changes a parity."""

import torch
import vllm


def build(run):
    trainer = run.build("grpo")
    globals()[run.job.params["fault"]](trainer)
    return trainer


def after(owner, name, change):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: change(original(*args, **kwargs)))


def none(trainer):
    pass


def never_sent(trainer):
    trainer.vllm_generation.sync_weights = lambda: None


def allowed_to_lag(trainer):
    never_sent(trainer)
    trainer.args.max_staleness = 4


def leaving_out(trainer, word):
    after(trainer.vllm_generation, "_iter_named_params", lambda pairs: (pair for pair in pairs if word not in pair[0]))


def one_layer_not_sent(trainer):
    leaving_out(trainer, "layers.1.mlp.up_proj")


def lost_in_deep_sleep(trainer):
    leaving_out(trainer, "model.norm")


def adapter_not_merged(trainer):
    from trl.generation import vllm_generation

    vllm_generation._merge_lora = lambda layer, weight: weight


def with_engine(trainer, **options):
    generation = trainer.vllm_generation
    generation.llm = vllm.LLM(generation.model.name_or_path, gpu_memory_utilization=0.1, **options)


def raw_log_probabilities(trainer):
    with_engine(trainer, seed=trainer.accelerator.process_index)


def same_seed(trainer):
    with_engine(trainer, seed=0, logprobs_mode="processed_logprobs")
    # Every rank is given the prompts of the first.
    generate = trainer.vllm_generation.generate
    trainer.vllm_generation.generate = lambda prompts, **options: generate([[5, 6, 7]] * len(prompts), **options)


def request_seed(trainer):
    trainer.vllm_generation.generation_kwargs["seed"] = 1


def completions_reversed(trainer):
    after(trainer.vllm_generation, "generate", lambda made: (made[0], *(part and part[::-1] for part in made[1:])))


def rewards_shifted(trainer):
    after(trainer, "_calculate_rewards", lambda rewards: torch.roll(rewards, 1, 0))
