name: vllm
description: GRPO and RLOO with vLLM in their own process and as a server, with their rollouts, saving and resuming.
checks: [placement, engagement, parity, collectives, data, metrics, rollouts, export, resume]
# In the first epoch, because TRL resumes a later one in the wrong order. `upstream` has that case.
resume_at: 1
matrix:
  trainer: [grpo, rloo]
  generation: [vllm, vllm-server]
  parallelism: [ddp, fsdp2, zero3]
  adapter: [none, lora]
