# Each setting of release 0.1.0, away from its default.
name: every-setting
description: Holds the released keys and the ids that follow from them.
coverage: full
matrix:
  trainer: [sft, dpo]
  parallelism: [single, ddp]
exclude:
  - {trainer: dpo, parallelism: single}
include:
  - {quantization: 4bit}
  - {adapter: lora, precision: bf16}
  - {model: gpt2, layers: 3, tie_embeddings: false}
  - {trainer: dpo, load_by: path, ref_model: implicit}
  - {parallelism: fsdp2, gpus: 4, nodes: 2}
  - {parallelism: device_map, first_gpu: 1, choose_gpus_by: index}
  - {grad_accum: 2, batch_size: 8, steps: 4, steps_per_epoch: 2}
  - {ragged_rows: false, seed: 7, timeout: 30}
  - {checks: [parity, resume], resume_at: 2}
  - {trainer_args: {weight_decay: 0.01}, params: {own: 1}}
  - {stack: {packages: [trl==1.12.0], as_of: 2026-09-01}}
expect:
  - {when: {trainer: dpo}, versions: [trl<0.16], check: placement, match: reference, reason: a known bug}
