name: a06-tensor-parallel-loss
description: >-
  Under tensor parallelism, the loss is scaled as if every rank had rows of its own.
  https://github.com/huggingface/transformers/issues/45994
trainer: causal_lm
parallelism: tp
include:
  - stack: {packages: [trl==1.3.0]}
  - stack: {packages: [trl==1.8.0]}
expect:
  - versions: [trl==1.3.0]
    check: parity
    match: the loss is
    reason: the loss is multiplied by the world size instead of the data-parallel size
