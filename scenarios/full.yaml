name: full
description: Three trainers by eleven modes by full fine-tuning, LoRA, int8 and nf4.
matrix:
  trainer: [sft, dpo, ppo]
  parallelism: [single, ddp, fsdp1, fsdp2, zero1, zero2, zero3, zero2-offload, zero3-offload, fsdp2-offload, device_map]
  adapter: [none, lora]
  quantization: [none, int8, nf4]
steps: 2
checks: [placement, engagement, parity, collectives, oracle, resume, export]

# Upstream faults. The version ranges start at the releases on which each was seen; a fix turns its cases into `xpassed`.
expect:
  - when: {parallelism: fsdp1, quantization: int8}
    check: crash
    match: flatten
    reason: FSDP1 flattens parameters into one floating tensor, and bitsandbytes has no floating storage for int8 weights

  - when: {trainer: [sft, dpo], parallelism: [fsdp2, fsdp2-offload], quantization: int8}
    check: crash
    match: no attribute 'CB'
    reason: FSDP2 replaces each int8 weight with a plain Parameter, which drops the state that bitsandbytes keeps on it

  - when: {trainer: sft, parallelism: fsdp2-offload, adapter: lora, quantization: [none, nf4]}
    versions: [trl>=1.20]
    signature: placement:all_gather_into_tensor
    reason: &offloaded_head >-
      accelerate finds no final norm inside a PEFT model and shards the head alone; TRL's fused head never calls it,
      so the weight stays offloaded, and TRL moves the hidden states to the CPU after it

  - when: {trainer: dpo, parallelism: fsdp2-offload, adapter: lora, quantization: [none, nf4]}
    versions: [trl>=1.20]
    signature: placement:mul
    reason: *offloaded_head

  - when: {trainer: sft, parallelism: device_map}
    versions: [trl>=1.20]
    signature: placement:div
    reason: TRL's fused head leaves the loss on the last GPU, and SFT divides it by a token count on the first

  - when: {trainer: dpo, parallelism: device_map}
    versions: [trl>=1.20]
    signature: placement:mul
    reason: TRL's fused head leaves its outputs on the last GPU, and DPO multiplies them by a mask on the first

  - when: {trainer: ppo, parallelism: fsdp1, quantization: [none, nf4]}
    check: crash
    match: "'weight' must be 2-D"
    reason: PPO generates with the policy inside its wrapper, so FSDP1 never gathers the flattened weights

  - when: {trainer: ppo, parallelism: [fsdp2, fsdp2-offload]}
    check: crash
    match: mixed torch.Tensor and DTensor
    reason: PPO generates with the policy inside its wrapper, so FSDP2 never gathers the sharded weights

  - when: {trainer: ppo, parallelism: device_map}
    check: placement
    match: in the reference model
    reason: PPO moves the split reference model to the first GPU, while its hooks still send activations to the last

  - when: {trainer: [sft, dpo], parallelism: fsdp1, adapter: lora, quantization: [none, nf4]}
    check: resume
    match: the starting value
    reason: PEFT misreads FSDP1's parameter names, and silently loads none of the checkpoint's adapter

  - when: {trainer: ppo, parallelism: ddp}
    check: export
    match: share memory
    reason: PPO does not find the policy inside DDP's wrapper, and saves the value model twice along with it

  - when: {trainer: ppo, parallelism: [zero1, zero2, zero3, zero2-offload, zero3-offload]}
    check: export
    match: no attribute 'get'
    reason: PPO puts the policy in the place of the DeepSpeed engine, whose config the Trainer then reads
