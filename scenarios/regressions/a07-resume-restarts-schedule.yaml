name: a07-resume-restarts-schedule
description: >-
  Under DeepSpeed, a resumed run starts the Trainer's schedule again.
  https://github.com/huggingface/transformers/issues/25863
trainer: causal_lm
parallelism: zero2
checks: [resume]
steps_per_epoch: 6
include:
  - stack: {packages: [transformers==4.32.1, deepspeed==0.14.5]}
  - stack: {packages: [transformers==4.33.3, deepspeed==0.14.5]}
expect:
  - versions: [transformers==4.32.1]
    check: resume
    match: the learning rate is
    reason: a scheduler that DeepSpeed did not make is neither saved nor loaded
