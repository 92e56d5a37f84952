name: f5-token-count
description: >-
  With a split model, the loss is on the last GPU and the token count that divides it on the first. It was fixed, and
  came back. https://github.com/huggingface/transformers/issues/35086
trainer: causal_lm
parallelism: device_map
include:
  - stack: {packages: [transformers==4.46.1]}
  - stack: {packages: [transformers==4.46.3]}
  - {stack: {packages: [transformers==4.46.3]}, trainer: sft, adapter: lora}
  - stack: {packages: [transformers==4.49.0]}
  - {stack: {packages: [transformers==4.49.0]}, trainer: sft, adapter: lora}
  - stack: {packages: [transformers==4.52.4]}
  - stack: {packages: [transformers==4.53.0]}
expect:
  - versions: ["transformers>=4.46.2,<4.47"]
    signature: placement:div
    reason: the Trainer moves the count to its own device
  - versions: ["transformers>=4.50,<4.53"]
    signature: placement:div
    reason: the Trainer moves the count to its own device again
