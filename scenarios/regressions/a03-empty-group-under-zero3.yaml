name: a03-empty-group-under-zero3
description: >-
  ZeRO-3 drops LoRA's empty parameter group behind the scheduler's back.
  https://github.com/huggingface/transformers/issues/43692
trainer: causal_lm
parallelism: zero3
adapter: lora
include:
  - stack: {packages: [transformers==5.0.0]}
  - stack: {}
expect:
  - versions: [transformers==5.0.0]
    check: crash
    match: zip()
    reason: the scheduler was made for two groups, and the optimizer has one
