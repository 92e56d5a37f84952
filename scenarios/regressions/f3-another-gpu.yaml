name: f3-another-gpu
description: >-
  Legacy PPO with the model on cuda:1, and the thread's question of how to train on a GPU other than the first.
  CUDA_VISIBLE_DEVICES works; naming the GPU by its index does not. https://github.com/huggingface/trl/issues/1438
include:
  - {trainer: "f3_ppo.py:moved_after_building", first_gpu: 1, choose_gpus_by: index, stack: {packages: [trl==0.8.1]}}
  - {trainer: ppo, stack: {packages: [trl==0.8.1]}}
  - {trainer: ppo, first_gpu: 1, stack: {packages: [trl==0.8.1]}}
  - {trainer: sft, first_gpu: 1}
  - {trainer: sft, first_gpu: 1, choose_gpus_by: index}
  - {trainer: ppo, first_gpu: 1}
  - {trainer: ppo, first_gpu: 1, choose_gpus_by: index}
  - {trainer: ppo, first_gpu: 1, parallelism: ddp}
expect:
  - when: {trainer: "f3_ppo.py:moved_after_building"}
    signature: placement:embedding
    reason: the trainer moves its inputs to the accelerator's device, wherever the model is
  - when: {trainer: sft, choose_gpus_by: index}
    check: crash
    match: nn.DataParallel
    reason: the Trainer takes every visible GPU, starting with cuda:0
  - when: {trainer: ppo, choose_gpus_by: index}
    check: placement
    match: on cuda:0, not on cuda:1
    reason: the trainer silently moves every model back to cuda:0
