name: b07-loss-on-later-gpu
description: >-
  With a split model, DPO leaves its loss on a later GPU. A stock split model does not show it. The trigger here is a
  guess: a layer that changes the current device, as a kernel library may. https://github.com/huggingface/trl/issues/1439
parallelism: device_map
adapter: lora
include:
  - {trainer: dpo, stack: {packages: [trl==0.7.11], as_of: 2024-02-20}}
  - {trainer: "b07_dpo.py:current_device_moves", stack: {packages: [trl==0.7.11], as_of: 2024-02-20}}
  - {trainer: "b07_dpo.py:current_device_moves", stack: {packages: [trl==0.8.0], as_of: 2024-02-20}}
expect:
  - when: {trainer: "b07_dpo.py:current_device_moves"}
    versions: [trl<0.8]
    check: placement
    reason: the loss is moved to the current device, and not to the Trainer's
