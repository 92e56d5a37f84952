name: f1-reference-on-cpu
description: >-
  DPO under FSDP leaves a separate reference model on the CPU. With LoRA there is no such model.
  https://github.com/hiyouga/LlamaFactory/issues/7641 and https://github.com/huggingface/trl/issues/1147
trainer: dpo
parallelism: fsdp1
include:
  - stack: {packages: [trl==0.15.2]}
  - stack: {packages: [trl==0.15.2]}
    adapter: lora
  - stack: {packages: [trl==0.16.0]}
expect:
  - when: {adapter: none}
    versions: [trl<0.16]
    check: placement
    match: in the reference model
    reason: the trainer neither shards the reference model nor moves it
