name: b15-engine-reloads-from-disk
description: >-
  In sleep mode, vLLM reloads the base model from disk after each synchronisation, so every rollout comes from the
  untrained policy. https://github.com/huggingface/trl/issues/5312
trainer: grpo
parallelism: ddp
generation: vllm
trainer_args: {vllm_enable_sleep_mode: true}
include:
  - stack: {packages: [trl==1.9.0]}
  - stack: {packages: [trl==1.10.0]}
  - stack: {}
expect:
  - versions: ["trl>=0.28.0,<1.10.0"]
    signature: "rollouts:stale weights"
    reason: generate calls reload_weights after the policy's weights were sent
