name: a05-vision-loss-undivided
description: >-
  Qwen2.5-VL takes the token count and ignores it, so its loss grows with the micro-batches and the ranks.
  https://github.com/huggingface/transformers/issues/40333
trainer: causal_lm
model: qwen2_5_vl
data: images
parallelism: ddp
grad_accum: 2
include:
  - stack: {packages: [transformers==4.55.4]}
  - stack: {packages: [transformers==4.56.2]}
expect:
  - versions: [transformers==4.55.4]
    check: parity
    match: the accumulation times the world size
    reason: the Trainer leaves the division to a model that does not divide
