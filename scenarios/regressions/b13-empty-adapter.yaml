name: b13-empty-adapter
description: >-
  Under ZeRO-3 without gathering on save, an adapter is saved empty. https://github.com/huggingface/trl/issues/4416
trainer: sft
parallelism: configs/zero3_no_gather.json
adapter: lora
trainer_args: {gradient_checkpointing: false}  # with it, the older releases crash first, as zero3-checkpoint-shapes shows
checks: [placement, engagement, parity, collectives, export]
include:
  - stack: {packages: [transformers==4.57.6]}
  - stack: {packages: [transformers==5.0.0]}
  - stack: {}
expect:
  - versions: [transformers<5]
    check: export
    reason: save_model writes the ranks' empty stand-ins
  - versions: [transformers==5.0.0]
    check: crash
    match: zip()
    reason: this release has the fix, but also the bug of a03
