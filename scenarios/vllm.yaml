name: vllm
description: GRPO and RLOO with vLLM in their own process and as a server, with their rollouts, saving and resuming.
checks: [placement, engagement, parity, collectives, data, metrics, rollouts, export, resume]
matrix:
  trainer: [grpo, rloo]
  generation: [vllm, vllm-server]
  parallelism: [ddp, fsdp2, zero3]
  adapter: [none, lora]
