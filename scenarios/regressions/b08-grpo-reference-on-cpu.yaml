name: b08-grpo-reference-on-cpu
description: >-
  Under FSDP, GRPO leaves its reference model on the CPU. https://github.com/huggingface/trl/issues/3348
trainer: grpo
parallelism: configs/fsdp_unsharded.yaml  # with shards, these releases fail earlier, in generation
include:
  - stack: {packages: [trl==0.17.0]}
  - stack: {packages: [trl==0.18.0]}
expect:
  - versions: ["trl>=0.14,<0.18"]
    check: placement
    match: in the reference model
    reason: the trainer neither shards the reference model nor moves it
