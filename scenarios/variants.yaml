name: variants
description: What the full matrix holds fixed - precision, accumulation, four ranks, fp4, the plain Trainer and other models.
matrix:
  trainer: [sft, dpo]
  parallelism: [ddp, fsdp1, fsdp2, zero2, zero3]
  precision: [bf16, fp16]
include:
  - {trainer: sft, parallelism: fsdp1, precision: fp16, trainer_args: {optim: adamw_torch}}
  - {trainer: sft, parallelism: single, grad_accum: 4}
  - {trainer: sft, parallelism: ddp, gpus: 4, grad_accum: 2}
  - {trainer: sft, parallelism: fsdp1, grad_accum: 2, quantization: fp4}
  - {trainer: sft, parallelism: fsdp2, gpus: 4, grad_accum: 2, model: qwen2}
  - {trainer: sft, parallelism: fsdp2, quantization: nf4, precision: bf16}
  - {trainer: sft, parallelism: zero2-offload, grad_accum: 4, precision: bf16}
  - {trainer: sft, parallelism: zero3, grad_accum: 2, model: gemma}
  - {trainer: dpo, parallelism: ddp, grad_accum: 4, quantization: fp4, precision: fp16}
  - {trainer: dpo, parallelism: ddp, ref_model: implicit, model: gpt2}
  - {trainer: dpo, parallelism: fsdp1, gpus: 4, grad_accum: 2}
  - {trainer: dpo, parallelism: fsdp1, quantization: nf4, precision: bf16}
  - {trainer: dpo, parallelism: zero1, grad_accum: 2, adapter: lora, precision: bf16}
  - {trainer: dpo, parallelism: zero3, gpus: 4, grad_accum: 2}
  - {trainer: causal_lm, parallelism: ddp, grad_accum: 2, quantization: int8, precision: fp16}
  - {trainer: causal_lm, parallelism: fsdp2-offload, adapter: lora}
  - {trainer: causal_lm, parallelism: zero3-offload, grad_accum: 2}
  - {trainer: causal_lm, parallelism: device_map, gpus: 4, model: gpt2}
  - {trainer: causal_lm, parallelism: device_map, quantization: nf4, precision: bf16}
  - {trainer: ppo, parallelism: ddp, gpus: 4, grad_accum: 2}
  - {trainer: ppo, parallelism: ddp, precision: fp16}
  - {trainer: ppo, parallelism: ddp, adapter: lora, ref_model: implicit}
  - {trainer: ppo, parallelism: zero2, grad_accum: 2, precision: bf16}
  - {trainer: ppo, parallelism: zero3, grad_accum: 2, precision: fp16}
expect:
  - when: {trainer: ppo, parallelism: ddp, adapter: lora, ref_model: implicit}
    check: crash
    match: has no attribute 'policy'
    reason: to switch the adapter off, PPO reads an attribute that DDP's wrapper does not pass on
  - when: {parallelism: fsdp1, precision: fp16, trainer_args: {}}
    check: crash
    match: doesn't match the broadcast shape
    reason: FSDP1's loss scaler notes an overflow in a tensor of one element, which fused AdamW subtracts from a scalar
