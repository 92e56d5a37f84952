name: smoke
description: Every trainer and every family of modes once. This is what a bare `samestep run` runs.
include:
  - {trainer: sft, parallelism: ddp, grad_accum: 2}
  - {trainer: sft, parallelism: fsdp2}
  - {trainer: sft, parallelism: zero3}
  - {trainer: sft, parallelism: ddp, quantization: nf4}
  - {trainer: dpo, parallelism: ddp}
  - {trainer: dpo, parallelism: fsdp1}
  - {trainer: dpo, parallelism: zero2}
  - {trainer: causal_lm, parallelism: device_map}
  - {trainer: ppo, parallelism: ddp}
  - {trainer: ppo, parallelism: ddp, quantization: nf4}
  - {trainer: ppo, parallelism: zero2}
