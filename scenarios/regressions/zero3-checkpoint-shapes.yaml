name: zero3-checkpoint-shapes
description: With LoRA under ZeRO-3, gradient checkpointing finds other shapes when it computes a layer again.
trainer: sft
parallelism: zero3
adapter: lora
steps: 1
trainer_args: {gradient_checkpointing: true}
include:
  - stack: {packages: [transformers==4.57.6]}
  - stack: {}
expect:
  - versions: [transformers==4.57.6]
    signature: crash:CheckpointError
    reason: ZeRO-3 has released the frozen weights by the time that the checkpoint compares their shapes
