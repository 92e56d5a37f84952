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
