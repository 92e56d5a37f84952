name: trainers
description: Every trainer, mode, model and kind of fine-tuning, covered pairwise, with the checks of `full`.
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

# Upstream faults, for the cases that the covering set holds. upstream.yaml has the smallest case of each.
expect:
  - when: {trainer: [causal_lm, sft], model: gpt2, parallelism: [fsdp1, zero2]}
    check: oracle
    match: the loss is
    reason: GPT-2 has no loss type, so the Trainer counts the label that its loss shifts away

  - when: {trainer: [grpo, rloo], model: gpt2, parallelism: [zero1, zero2-offload]}
    check: parity
    match: the gradient norm
    reason: completions are scored without position ids, so left padding shifts GPT-2's absolute positions

  - when: {trainer: [grpo, rloo], parallelism: [single, ddp, fsdp2, zero1, zero2, zero3, zero2-offload, zero3-offload]}
    check: resume
    match: the data differs
    reason: the sampler has no set_epoch, so a later epoch is resumed in the first one's order

  - when: {trainer: [grpo, rloo], parallelism: fsdp1, adapter: none}
    check: crash
    match: Inconsistent compute device
    reason: under FSDP the reference model is loaded with an automatic device map, onto the first GPU in every rank

  - when: {trainer: [grpo, rloo], parallelism: fsdp2-offload}
    signature: placement:embedding
    reason: generate moves its inputs to the model's device, which is the CPU while the weights are offloaded

  - when: {trainer: [sft, grpo, rloo, kto], parallelism: device_map, tie_embeddings: false}
    versions: [trl>=1.20]
    check: placement
    match: trl/trainer/
    reason: TRL's fused head leaves its outputs on the last GPU

  - when: {trainer: sft, parallelism: fsdp2-offload, adapter: lora}
    versions: [trl>=1.20]
    signature: placement:all_gather_into_tensor
    reason: TRL's fused head reads a weight that FSDP2 has not gathered, and follows it to the CPU

  - when: {trainer: sft, parallelism: fsdp1, adapter: lora}
    check: resume
    match: the starting value
    reason: PEFT misreads FSDP1's parameter names, and silently loads none of the checkpoint's adapter

  - when: {trainer: ppo, parallelism: [fsdp1, fsdp2, fsdp2-offload]}
    check: crash
    match: transformers/models/
    reason: PPO generates with the policy inside its wrapper, so FSDP never gathers the weights

  - when: {trainer: ppo, parallelism: device_map}
    check: placement
    match: in the reference model
    reason: PPO moves the split reference model to the first GPU, while its hooks still send activations to the last

  - when: {trainer: ppo, parallelism: [ddp, zero1, zero2, zero3, zero2-offload, zero3-offload]}
    check: export
    match: while saving
    reason: PPO's save_model mishandles both DDP's wrapper and the DeepSpeed engine
