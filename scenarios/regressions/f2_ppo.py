"""The trainers of the f2 scenarios."""

from pathlib import Path
from typing import Any

import accelerate
import peft
import torch
import transformers
import trl

from samestep.recipes.support.run import Run


def with_reward_buffer(run: Run) -> Any:
    policy = run.with_adapter(run.load_model(device_map={"": accelerate.Accelerator().local_process_index}))
    model = trl.AutoModelForCausalLMWithValueHead.from_pretrained(policy, summary_dropout_prob=0.0)
    model.register_buffer("reward_head_weight", torch.zeros(1, policy.config.hidden_size))
    run.provide(policy=model)
    return run.build("ppo")


def stages(run: Run) -> Any:
    accelerate.PartialState()  # quantized models load onto the current device

    def load(model_class: Any, quantization: str) -> Any:
        options = run.load_options(quantization=quantization)
        return model_class.from_pretrained(run.model_folder(), num_labels=1, **options)

    def generator(quantization: str) -> Any:
        return load(transformers.AutoModelForCausalLM, quantization)

    def scorer(quantization: str) -> Any:
        return load(transformers.AutoModelForSequenceClassification, quantization)

    def train(trainer_name: str, model: Any) -> Path:
        run.provide(policy=model)
        trainer = run.build(trainer_name)
        trainer.train()
        trainer.save_model(run.output_dir / trainer_name)
        trainer.accelerator.wait_for_everyone()
        return run.output_dir / trainer_name

    tuned = train("sft", generator(run.job.params["sft"]))

    for_scoring = peft.LoraConfig.from_pretrained(tuned)
    for_scoring.task_type, for_scoring.inference_mode = "SEQ_CLS", False
    model = peft.get_peft_model(scorer(run.job.params["reward"]), for_scoring)
    # The adapter was saved without a scoring head, so the new head is laid under it.
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(model) | peft.load_peft_weights(str(tuned)))
    scoring = train("reward", model)

    last = run.job.quantization
    run.provide(
        policy=peft.PeftModel.from_pretrained(generator(last), tuned, is_trainable=True),
        reference=peft.PeftModel.from_pretrained(generator(last), tuned),
        # PPO reaches into these two for their backbone and head, past which PEFT's wrapper would lead it.
        reward=peft.PeftModel.from_pretrained(scorer(last), scoring).get_base_model(),
        value=peft.PeftModel.from_pretrained(scorer(last), scoring, is_trainable=True).get_base_model(),
    )
    return run.build("ppo")
