name: b03-preference-loss-undivided
description: >-
  DPO's loss is not divided by the accumulation. https://github.com/huggingface/transformers/issues/35856
trainer: dpo
grad_accum: 4
include:
  - stack: {packages: [trl==0.13.0, transformers==4.48.1]}
  - stack: {packages: [trl==0.14.0, transformers==4.48.1]}
expect:
  - versions: [trl==0.13.0]
    check: parity
    match: which is the accumulation
    reason: the Trainer takes the loss for one that is already divided by the step's tokens
