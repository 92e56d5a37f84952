name: b06-ragged-gather
description: >-
  SFT gathers logits whose length differs between the ranks. https://github.com/huggingface/trl/issues/2890
trainer: sft
parallelism: ddp
include:
  - stack: {packages: [trl==0.15.0]}
  - stack: {packages: [trl==0.15.1]}
expect:
  - versions: [trl==0.15.0]
    check: collectives
    match: shape mismatch
    reason: each rank pads to its own longest row
