name: a10-cache-keeps-layers-gathered
description: >-
  With LoRA under FSDP and the model's cache left on, a rank's peak memory grows far beyond its share.
  https://github.com/huggingface/transformers/issues/39795
trainer: causal_lm
parallelism: fsdp1
adapter: lora
checks: [memory]
matrix:
  stack: [{packages: [transformers==4.49.0]}, {packages: [transformers==4.54.0]}]
expect:
  - versions: [transformers==4.54.0]
    check: memory
    match: peak memory grew
    reason: FSDP does not release the gathered parameters of a layer
