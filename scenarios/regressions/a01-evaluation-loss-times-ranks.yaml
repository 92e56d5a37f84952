name: a01-evaluation-loss-times-ranks
description: >-
  With tokens averaged across devices, the evaluation loss is multiplied by the world size.
  https://github.com/huggingface/transformers/issues/35078
trainer: causal_lm
parallelism: ddp
steps: 2
trainer_args: {eval_strategy: steps, eval_steps: 2}
include:
  - stack: {packages: [transformers==4.47.1]}
  - stack: {packages: [transformers==4.52.4]}
expect:
  - versions: [transformers==4.47.1]
    check: metrics
    match: the logged eval_loss
    reason: the loss is scaled by the world size even where no token count divided it
