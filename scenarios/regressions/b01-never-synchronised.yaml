name: b01-never-synchronised
description: >-
  The Trainer runs every DDP step without synchronising gradients.
  https://github.com/huggingface/transformers/issues/34645
trainer: causal_lm
parallelism: ddp
include:
  - stack: {packages: [transformers==4.46.2]}
  - stack: {packages: [transformers==4.46.3]}
expect:
  - versions: [transformers==4.46.2]
    check: parity
    match: the ranks drift apart
    reason: each step's last micro-batch also runs under no_sync
