name: a04-router-loss-times-ranks
description: >-
  With tokens averaged across devices, a router's loss is counted once for each rank.
  https://github.com/huggingface/transformers/issues/48690
trainer: causal_lm
model: ./configs/qwen3_moe
parallelism: ddp
matrix:
  trainer_args: [{average_tokens_across_devices: true}, {average_tokens_across_devices: false}]
expect:
  - when: {trainer_args: {average_tokens_across_devices: true}}
    check: parity
    match: the router's loss is counted 2 times
    reason: the whole loss is multiplied by the world size, although only its token term was divided by all tokens
