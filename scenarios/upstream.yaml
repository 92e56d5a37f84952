name: upstream
description: The smallest case of each upstream bug that is still open. All were seen on virtual devices only.
steps: 1
include:
  # Silent. examples/upstream shows each without samestep, and docs/upstream.md has the names.
  - {trainer: causal_lm, model: gpt2, checks: [oracle]}
  - {trainer: causal_lm, parallelism: fsdp1, adapter: lora, checks: [resume]}
  - {trainer: grpo, checks: [resume]}
  - {trainer: grpo, parallelism: ddp, model: gpt2, steps: 2}
  - {trainer: causal_lm, parallelism: zero2, steps: 2, trainer_args: {optim: adafactor}}
  - {trainer: causal_lm, parallelism: ddp, model: ./regressions/configs/qwen3_moe}
  - {trainer: causal_lm, parallelism: tp, model: qwen3, grad_accum: 2}
  - {trainer: causal_lm, parallelism: fsdp2-tp, adapter: lora, checks: [parity]}
  - {trainer: causal_lm, parallelism: dp, precision: bf16}
  - {trainer: causal_lm, parallelism: dp, trainer_args: {eval_strategy: steps, eval_steps: 1}}
  - {trainer: causal_lm, parallelism: ddp, model: bart}
  - {trainer: causal_lm, parallelism: sp, grad_accum: 2}
  - {trainer: causal_lm, parallelism: cp, model: qwen2_5_vl}
  - {trainer: sft, parallelism: fsdp2, model: qwen2_5_vl}
  - {trainer: causal_lm, parallelism: ddp, model: hunyuan_vl, data: images, batch_size: 4}
  - {trainer: causal_lm, parallelism: tp, trainer_args: {eval_strategy: steps, eval_steps: 1}}
  # Misplaced tensors
  - {trainer: sft, parallelism: device_map}
  - {trainer: dpo, parallelism: device_map}
  - {trainer: sft, parallelism: fsdp2-offload, adapter: lora}
  - {trainer: grpo, parallelism: fsdp1}
  - {trainer: grpo, parallelism: fsdp2, gpus: 4}
  - {trainer: grpo, parallelism: fsdp2-offload}
  - {trainer: ppo, parallelism: device_map}
  # Crashes
  - {trainer: causal_lm, parallelism: tp, adapter: dora}
  - {trainer: causal_lm, parallelism: fsdp1, adapter: dora}
  - {trainer: causal_lm, parallelism: dp, model: qwen2_5_vl, data: images}
  - {trainer: causal_lm, parallelism: sp, model: qwen2_5_vl}
  - trainer: causal_lm
    parallelism: ddp
    adapter: lora
    trainer_args: {gradient_checkpointing: true, gradient_checkpointing_kwargs: {use_reentrant: true}}
  - {trainer: sft, parallelism: ddp, model: qwen2_5_vl, steps: 2}
  - {trainer: causal_lm, parallelism: fsdp1, precision: fp16}
  - {trainer: causal_lm, parallelism: fsdp1, quantization: int8}
  - {trainer: causal_lm, parallelism: fsdp2, quantization: int8}
  - {trainer: dpo, parallelism: ddp, trainer_args: {precompute_ref_log_probs: true}}
  - {trainer: ppo, parallelism: fsdp2}
  - {trainer: ppo, parallelism: ddp, adapter: lora, ref_model: implicit}
  - {trainer: ppo, parallelism: ddp, checks: [export]}
  - {trainer: ppo, parallelism: zero2, checks: [export]}
expect:
  - when: {trainer: causal_lm, model: gpt2}
    check: oracle
    match: the loss is
    reason: GPT-2 has no loss type, so the Trainer counts the label that its loss shifts away
  - when: {trainer: causal_lm, parallelism: fsdp1, adapter: lora, quantization: none}
    check: resume
    match: the starting value
    reason: PEFT misreads FSDP1's parameter names, and silently loads none of the checkpoint's adapter
  - when: {trainer: grpo, parallelism: single}
    check: resume
    match: the data differs
    reason: the sampler has no set_epoch, so a later epoch is resumed in the first one's order
  - when: {trainer: grpo, model: gpt2}
    check: parity
    match: the gradient norm
    reason: completions are scored without position ids, so left padding shifts GPT-2's absolute positions
  - when: {trainer: sft, parallelism: device_map}
    signature: placement:div
    reason: TRL's fused head leaves its outputs on the last GPU
  - when: {trainer: dpo, parallelism: device_map}
    signature: placement:mul
    reason: TRL's fused head leaves its outputs on the last GPU
  - when: {trainer: sft, parallelism: fsdp2-offload}
    signature: placement:all_gather_into_tensor
    reason: TRL's fused head reads a weight that FSDP2 has not gathered, and follows it to the CPU
  - when: {trainer: grpo, parallelism: fsdp1}
    check: crash
    match: Inconsistent compute device
    reason: under FSDP the reference model is loaded with an automatic device map, onto the first GPU in every rank
  - when: {trainer: grpo, parallelism: fsdp2}
    check: placement
    match: in the reference model
    reason: under FSDP the reference model is loaded with an automatic device map, whose hooks outlast the sharding
  - when: {trainer: grpo, parallelism: fsdp2-offload}
    signature: placement:embedding
    reason: generate moves its inputs to the model's device, which is the CPU while the weights are offloaded
  - when: {trainer: ppo, parallelism: device_map}
    check: placement
    match: in the reference model
    reason: PPO moves the split reference model to the first GPU, while its hooks still send activations to the last
  - when: {trainer: causal_lm, parallelism: zero2, trainer_args: {optim: adafactor}}
    signature: parity:update
    reason: ZeRO hands the optimizer one flat partition, so Adafactor neither factors nor scales each matrix by itself
  - when: {trainer: causal_lm, parallelism: ddp, adapter: lora}
    signature: crash:RuntimeError Expected to mark a variable
    reason: the Trainer has DDP search a PEFT model for unused parameters, which reentrant checkpointing rules out
  - when: {parallelism: fsdp1, quantization: int8}
    check: crash
    match: flatten
    reason: FSDP1 flattens parameters into one floating tensor, and bitsandbytes has no floating storage for int8 weights
  - when: {parallelism: fsdp2, quantization: int8}
    check: crash
    match: no attribute 'CB'
    reason: FSDP2 replaces each int8 weight with a plain Parameter, which drops the state that bitsandbytes keeps on it
  - when: {trainer: dpo, parallelism: ddp}
    check: crash
    match: Failed to open local file
    reason: only the first rank writes the precomputed cache, and for a dataset in memory each rank looks in its own folder
  - when: {trainer: ppo, parallelism: fsdp2}
    check: crash
    match: mixed torch.Tensor and DTensor
    reason: PPO generates with the policy inside its wrapper, so FSDP never gathers the weights
  - when: {trainer: ppo, ref_model: implicit}
    check: crash
    match: has no attribute 'policy'
    reason: to switch the adapter off, PPO reads an attribute that DDP's wrapper does not pass on
  - when: {trainer: ppo, parallelism: ddp, adapter: none}
    check: export
    match: share memory
    reason: PPO does not find the policy inside DDP's wrapper, and saves the value model twice along with it
  - when: {trainer: ppo, parallelism: zero2}
    check: export
    match: no attribute 'get'
    reason: PPO puts the policy in the place of the DeepSpeed engine, whose config the Trainer then reads
  - when: {model: ./regressions/configs/qwen3_moe}
    check: parity
    match: the router's loss is counted 2 times
    reason: the whole loss is multiplied by the world size, although only its token term was divided by all tokens
  - when: {parallelism: tp, model: qwen3}
    check: parity
    match: the gradient norm
    reason: after each micro-batch, a hook sums the accumulated gradient of a head's norm over the ranks once more
  - when: {parallelism: fsdp2-tp, adapter: lora}
    check: parity
    match: the ranks drift apart
    reason: the half of an adapter that tensor parallelism splits is never averaged over the other ranks
  - when: {parallelism: dp, precision: bf16}
    signature: engagement:precision
    reason: the Trainer does not hand nn.DataParallel to accelerate, which alone turns autocast on
  - when: {parallelism: dp, precision: fp32, model: llama}
    check: metrics
    match: eval_loss
    reason: the loss is multiplied by the number of GPUs, although a short batch reaches fewer of them
  - when: {model: bart}
    check: parity
    match: which is the world size
    reason: the model ignores the token count, so its mean is multiplied by the world size and by the accumulation
  - when: {parallelism: sp, grad_accum: 2}
    signature: parity:loss
    reason: under Ulysses the Trainer stops counting the tokens of a step, and takes a mean of each micro-batch's mean
  - when: {parallelism: cp, model: qwen2_5_vl}
    signature: parity:loss
    reason: a model that takes no token count averages over each rank's piece of a row, however many tokens that has
  - when: {trainer: sft, parallelism: fsdp2, model: qwen2_5_vl}
    signature: parity:gradient norm
    reason: TRL's fused head gathers a weight that is sharded alone, so its gradient is never averaged over the ranks
  - when: {model: hunyuan_vl}
    signature: parity:loss
    reason: the model numbers images through the whole batch, so a row's positions depend on the rows before it
  - when: {parallelism: tp, model: llama, adapter: none}
    check: metrics
    match: gathered_predictions
    reason: predictions are gathered from all ranks, although those that split a model hold the same rows
  - when: {parallelism: fsdp1, adapter: dora}
    check: crash
    match: dora.py
    reason: DoRA reads the shape of a weight that FSDP1 has flattened and not gathered
  - when: {parallelism: dp, model: qwen2_5_vl}
    check: crash
    match: StopIteration
    reason: the model asks its parameters for a type, and a replica has none
  - when: {parallelism: sp, model: qwen2_5_vl}
    check: crash
    match: not NoneType
    reason: the model hands its attention no position ids, which Ulysses gathers
  - when: {parallelism: tp, adapter: dora}
    check: crash
    match: mixed torch.Tensor and DTensor
    reason: DoRA adds its plain low-rank weight to a base weight that tensor parallelism has made a DTensor
  - when: {trainer: sft, parallelism: ddp, model: qwen2_5_vl}
    signature: crash:RuntimeError Expected to have finished reduction
    reason: under checkpointing, which TRL turns on, DDP is not told that rows without images leave the encoder unused
  - when: {parallelism: fsdp1, precision: fp16}
    check: crash
    match: doesn't match the broadcast shape
    reason: FSDP1's loss scaler notes an overflow in a tensor of one element, which fused AdamW subtracts from a scalar
