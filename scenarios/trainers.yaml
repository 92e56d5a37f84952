name: trainers
description: Every trainer, mode, model and kind of fine-tuning, covered pairwise, with every check.
coverage: pairwise
matrix:
  trainer: [causal_lm, sft, dpo, ppo, grpo, rloo, kto, orpo, reward]
  parallelism: [single, ddp, fsdp1, fsdp2, zero1, zero2, zero3, zero2-offload, zero3-offload, fsdp2-offload, device_map]
  model: [llama, qwen2, gpt2, gemma]
  tie_embeddings: [false, true]
  adapter: [none, lora]
  grad_accum: [1, 2]
steps: 2
checks: [placement, engagement, parity, collectives, oracle, resume, export]
