name: b12-resume-replays-shuffle
description: >-
  A run that is resumed inside the second epoch gets the first epoch's order.
  https://github.com/huggingface/transformers/issues/40691
trainer: causal_lm
checks: [placement, engagement, parity, collectives, resume]
include:
  - stack: {packages: [transformers==4.57.6]}
  - stack: {packages: [transformers==5.0.0]}
expect:
  - versions: ["transformers>=4.49,<5", accelerate<=1.14]
    check: resume
    match: the data differs
    reason: the epoch is set before the loader is wrapped to skip batches
