name: a09-sampling-window
description: >-
  GRPO's DAPO loss is divided by the tokens of all the steps that share a batch of samples.
  https://github.com/huggingface/trl/issues/6024
trainer: grpo
parallelism: ddp
grad_accum: 2
steps: 2
trainer_args: {loss_type: dapo, steps_per_generation: 4}
include:
  - stack: {packages: [trl==1.8.0]}
  - stack: {}
expect:
  - versions: [trl==1.8.0]
    check: parity
    match: how many steps share their samples
    reason: the count spans the generation batch, and a step holds half of it
