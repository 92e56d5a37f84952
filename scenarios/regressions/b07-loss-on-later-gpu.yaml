name: b07-loss-on-later-gpu
description: >-
  With a split model, DPO leaves its loss on a later GPU. https://github.com/huggingface/trl/issues/1439
trainer: dpo
parallelism: device_map
adapter: lora
trainer_args: {loss_type: kto_pair}  # the standard loss is moved on the way
include:
  - stack: {packages: [trl==0.7.11], as_of: 2024-02-20}
  - stack: {packages: [trl==0.8.0], as_of: 2024-02-20}
expect:
  - versions: [trl<0.8]
    check: placement
    reason: the loss is not moved to the Trainer's device
