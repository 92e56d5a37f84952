name: a06-tensor-parallel-loss
description: >-
  Under tensor parallelism, the loss is scaled as if every rank had rows of its own. Both stacks also take the norm of
  each rank's shards for the whole, which would show first, so only the last case clips and none compares the logs.
  https://github.com/huggingface/transformers/issues/45994
trainer: causal_lm
parallelism: tp
checks: [placement, engagement, parity, collectives]
include:
  - {stack: {packages: [trl==1.3.0]}, trainer_args: {max_grad_norm: 0}}
  - {stack: {packages: [trl==1.8.0]}, trainer_args: {max_grad_norm: 0}}
  - {stack: {packages: [trl==1.8.0]}, trainer_args: {max_grad_norm: 1}}
expect:
  - versions: [trl==1.3.0]
    check: parity
    match: the loss is
    reason: the loss is multiplied by the world size instead of the data-parallel size
  - when: {trainer_args: {max_grad_norm: 1}}
    check: parity
    match: the ranks drift apart
    reason: the shards are plain tensors, so each rank clips by the norm of its own
