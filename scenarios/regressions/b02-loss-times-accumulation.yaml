name: b02-loss-times-accumulation
description: >-
  The loss is multiplied by the accumulation. It was fixed, and came back.
  https://github.com/huggingface/transformers/issues/35121 and
  https://github.com/huggingface/transformers/issues/35651
trainer: sft
grad_accum: 4
include:
  - stack: {packages: [transformers==4.47.0]}
  - stack: {packages: [transformers==4.47.1]}
  - stack: {packages: [transformers==4.48.0]}
  - stack: {packages: [transformers==4.48.1]}
expect:
  - versions: [transformers==4.47.0]
    check: parity
    match: which is the accumulation
    reason: the loss is not divided for the accumulation
  - versions: [transformers==4.48.0]
    check: parity
    match: which is the accumulation
    reason: the loss is again not divided for the accumulation
