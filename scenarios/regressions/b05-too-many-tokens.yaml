name: b05-too-many-tokens
description: >-
  The causal loss is divided by more tokens than it sums over. Every mode is equally wrong, so parity holds.
  https://github.com/huggingface/transformers/issues/46204
trainer: causal_lm
checks: [placement, engagement, parity, collectives, oracle]
include:
  - stack: {packages: [transformers==5.9.0]}
  - stack: {packages: [transformers==5.10.1]}
expect:
  - versions: ["transformers>=4.46.2,<5.10"]
    check: oracle
    match: the loss is
    reason: labels are counted before the shift drops each row's first
