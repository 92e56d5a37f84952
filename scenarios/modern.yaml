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
