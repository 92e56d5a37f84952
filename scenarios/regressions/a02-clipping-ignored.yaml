name: a02-clipping-ignored
description: >-
  A DeepSpeed config without gradient_clipping silently ignores max_grad_norm.
  https://github.com/axolotl-ai-cloud/axolotl/issues/1381
trainer: causal_lm
trainer_args: {max_grad_norm: 0.1}
matrix:
  parallelism: [configs/zero2_without_clipping.json, configs/zero2_with_clipping.json]
expect:
  - when: {parallelism: configs/zero2_without_clipping.json}
    check: parity
    match: clipped differently
    reason: the Trainer hands max_grad_norm to DeepSpeed only where the config says auto
