name: b10-path-splits-model
description: >-
  A model that is given by its path is split across the GPUs, although DDP wants it whole on each.
  https://github.com/huggingface/trl/issues/3950
trainer: sft
parallelism: ddp
load_by: path
layers: 8  # an automatic map keeps a smaller model on one GPU
include:
  - stack: {packages: [trl==0.26.2]}
  - stack: {packages: [trl==0.27.0]}
expect:
  - versions: [trl==0.26.*]
    check: crash
    match: loaded with `device_map='auto'`
    reason: the trainer loads it with an automatic device map
