name: int8
description: Enough seeds for an activation to round the other way now and then. The int8 bounds are made from it.
matrix:
  trainer: [sft, dpo]
  parallelism: [ddp, zero2]
  seed: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
quantization: int8
grad_accum: 2
