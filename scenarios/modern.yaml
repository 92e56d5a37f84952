name: modern
description: Meshes, forms of data, short last batches, attention, DoRA and further architectures, covered pairwise.
coverage: pairwise
matrix:
  trainer: [causal_lm, sft]
  parallelism: [ddp, fsdp2, zero2, dp, hsdp, tp, fsdp2-tp, cp, sp]
  adapter: [none, dora]
  model: [llama, qwen3_moe, qwen2_5_vl]
  attention: [auto, eager, flash_attention_2]
  data: [rows, stream, chat]
  rows: [null, 21]
steps: 2
expect:
  - when: {trainer: sft, parallelism: dp}
    check: crash
    match: does not support `nn.DataParallel`
    reason: TRL refuses nn.DataParallel, whose replicas would all run its fused head on the first one's weights
  - when: {parallelism: [tp, fsdp2-tp], adapter: dora}
    check: crash
    match: mixed torch.Tensor and DTensor
    reason: DoRA adds its plain low-rank weight to a base weight that tensor parallelism has made a DTensor
  - when: {parallelism: sp, model: qwen2_5_vl}
    check: crash
    match: not NoneType
    reason: the model hands its attention no position ids, which Ulysses gathers
  - when: {parallelism: cp, model: qwen2_5_vl}
    signature: parity:loss
    reason: a model that takes no token count averages over each rank's piece of a row, however many tokens that has
  - when: {trainer: sft, parallelism: hsdp, model: qwen2_5_vl, adapter: none}
    signature: parity:ranks
    reason: TRL's fused head gathers a weight that is sharded alone, so its gradient is never averaged over the ranks
  - when: {trainer: sft, parallelism: ddp, model: qwen2_5_vl, adapter: none}
    signature: crash:RuntimeError Expected to have finished reduction
    reason: under checkpointing, which TRL turns on, DDP is not told that rows without images leave the encoder unused
