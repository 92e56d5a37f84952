name: planted
description: Planted faults, each with the finding that it must give. The detection record is made from them.
parallelism: ddp
include:
  - trainer: planted.py:doubled_gradient
  - {trainer: "planted.py:doubled_gradient_behind_clipping", trainer_args: {max_grad_norm: 1.0}}
  - trainer: planted.py:halved_gradient
  - trainer: planted.py:gradient_off_by_a_hundredth
  - trainer: planted.py:gradient_off_by_a_thousandth
  - trainer: planted.py:one_layer_off_by_a_thousandth
  - trainer: planted.py:one_norm_never_trains
  - trainer: planted.py:reduced_in_bfloat16
  - trainer: planted.py:unsynchronised
  - {trainer: "planted.py:loss_not_divided_by_accumulation", grad_accum: 4}
  - trainer: planted.py:tokens_counted_per_rank
  - trainer: planted.py:every_rank_reads_the_same_rows
  - trainer: planted.py:reference_drifts
  - trainer: planted.py:step_skipped
  - trainer: planted.py:nan_in_second_step
  - trainer: planted.py:cpu_buffer
  - trainer: planted.py:cpu_operand
  - {trainer: "planted.py:fsdp_falls_back", parallelism: fsdp2}
  - {trainer: "planted.py:resume_forgets_the_optimizer", checks: [parity, resume], trainer_args: {lr_scheduler_type: constant}}
  - {trainer: "planted.py:saves_untrained_weights", checks: [parity, export]}
  - {trainer: "planted.py:saves_nothing", checks: [parity, export]}
expect:
  - {when: {trainer: "planted.py:doubled_gradient"}, check: parity, match: "too large by a constant factor of 2, which is the world size", reason: planted}
  - {when: {trainer: "planted.py:halved_gradient"}, check: parity, match: too small by a constant factor of 2, reason: planted}
  - {when: {trainer: "planted.py:gradient_off_by_a_hundredth"}, check: parity, match: the gradient norm, reason: planted}
  - {when: {trainer: "planted.py:gradient_off_by_a_thousandth"}, check: parity, match: the gradient norm, reason: planted}
  - {when: {trainer: "planted.py:one_layer_off_by_a_thousandth"}, check: parity, match: layers.1.mlp.down_proj, reason: planted}
  - {when: {trainer: "planted.py:one_norm_never_trains"}, check: parity, match: model.norm.weight has norm 0, reason: planted}
  - {when: {trainer: "planted.py:reduced_in_bfloat16"}, check: parity, match: the gradient of, reason: planted}
  - {when: {trainer: "planted.py:unsynchronised"}, check: parity, match: the ranks drift apart, reason: planted}
  - {when: {trainer: "planted.py:loss_not_divided_by_accumulation"}, check: parity, match: "4, which is the accumulation", reason: planted}
  - {when: {trainer: "planted.py:tokens_counted_per_rank"}, check: parity, match: the gradient of, reason: planted}
  - {when: {trainer: "planted.py:every_rank_reads_the_same_rows"}, check: data, match: the ranks read the same rows, reason: planted}
  - {when: {trainer: "planted.py:reference_drifts"}, check: parity, match: a frozen model moved, reason: planted}
  - {when: {trainer: "planted.py:step_skipped"}, check: parity, match: 2 steps were taken, reason: planted}
  - {when: {trainer: "planted.py:nan_in_second_step"}, check: parity, match: is NaN, reason: planted}
  - {when: {trainer: "planted.py:cpu_buffer"}, check: placement, match: buffer forgotten, reason: planted}
  - {when: {trainer: "planted.py:cpu_operand"}, check: placement, match: mul got tensors, reason: planted}
  - {when: {trainer: "planted.py:fsdp_falls_back"}, check: engagement, match: ran under ddp, reason: planted}
  - {when: {trainer: "planted.py:resume_forgets_the_optimizer"}, check: resume, match: the update of, reason: planted}
  - {when: {trainer: "planted.py:saves_untrained_weights"}, check: export, match: logits, reason: planted}
  - {when: {trainer: "planted.py:saves_nothing"}, check: export, match: does not load, reason: planted}
  - {when: {trainer: "planted.py:doubled_gradient_behind_clipping"}, check: parity, match: the gradient norm, reason: planted}
