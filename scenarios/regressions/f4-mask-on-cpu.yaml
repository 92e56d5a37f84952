name: f4-mask-on-cpu
description: >-
  A PPO rollout compares a range of positions, made without a device, with indices on the GPU. The faulty code was never
  released, so its pattern is written out here. https://github.com/OpenRLHF/OpenRLHF/issues/325
parallelism: zero3
matrix:
  trainer: ["f4_rollout.py:mask_without_device", "f4_rollout.py:mask_on_device"]
expect:
  - when: {trainer: "f4_rollout.py:mask_without_device"}
    check: placement
    match: f4_rollout.py
    reason: torch.arange makes the positions on the CPU
