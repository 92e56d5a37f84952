name: b14-entropy-mask-gather
description: >-
  GRPO's entropy mask gathers tensors whose shapes differ between the ranks.
  https://github.com/huggingface/trl/issues/4041
trainer: grpo
parallelism: ddp
trainer_args: {top_entropy_quantile: 0.5}
include:
  - stack: {packages: [trl==0.22.2]}
  - stack: {packages: [trl==0.23.1]}
expect:
  - versions: ["trl>=0.21,<0.23"]
    check: collectives
    match: shape mismatch
    reason: each rank gathers as many entropies as it has tokens
