name: fsdp-wrapper-dropped
description: The Trainer wraps the model for FSDP1, and then trains the one from inside the wrapper.
trainer: causal_lm
parallelism: fsdp1
include:
  - stack: {packages: [transformers==4.53.0]}
  - stack: {packages: [transformers==4.53.1]}
expect:
  - versions: [transformers==4.53.0]
    check: crash
    match: "'weight' must be 2-D"
    reason: the training loop keeps its reference to the bare model, whose weights stay flattened
