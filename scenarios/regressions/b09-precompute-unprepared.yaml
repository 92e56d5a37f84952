name: b09-precompute-unprepared
description: >-
  Without an explicit reference, DPO precomputes log-probabilities on a model that ZeRO has not placed yet.
  https://github.com/huggingface/trl/issues/6403
trainer: b09_dpo.py:dpo_from_disk
parallelism: zero2
ref_model: implicit
trainer_args: {precompute_ref_log_probs: true}
include:
  - stack: {packages: [trl==1.8.0]}
  - stack: {packages: [trl==1.9.0]}
expect:
  - versions: [trl==1.8.0]
    check: placement
    match: cpu
    reason: the policy is still on the CPU when it stands in for the reference
