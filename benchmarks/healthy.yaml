name: healthy
description: Sound training, in which any finding is a false alarm. The detection record and the bounds are made from it.
matrix:
  trainer: [sft, dpo, grpo, kto, orpo, reward]
  parallelism: [ddp, fsdp2, zero2]
  precision: [fp32, bf16, fp16]
  seed: [1, 2, 3, 4]
grad_accum: 2
