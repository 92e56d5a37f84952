name: b04-offload-drops-gradients
description: >-
  ZeRO-2 with offload loses the gradients of some micro-batches. https://github.com/deepspeedai/DeepSpeed/issues/7967
trainer: causal_lm
parallelism: zero2-offload
grad_accum: 4
include:
  - stack: {packages: [deepspeed==0.18.4]}
  - stack: {packages: [deepspeed==0.19.0]}
expect:
  - versions: ["deepspeed>=0.15.2,<0.19"]
    check: parity
    match: gradient norm
    reason: only a step's last micro-batch reaches the CPU optimizer
