# The right explanation of each silent fault, which detection.py holds the findings to. The labels are model-labelled.
# `functions` are those that the upstream fix changed, and those that they call. A bug without a fix has none.
real:
  a01-evaluation-loss-times-ranks: {stage: loss, functions: [compute_loss]}
  a02-clipping-ignored: {stage: clipping}
  a04-router-loss-times-ranks: {stage: loss}
  a05-vision-loss-undivided: {stage: loss, functions: [forward, ForCausalLMLoss, fixed_cross_entropy]}
  a06-tensor-parallel-loss: {stage: loss, functions: [compute_loss]}
  a07-resume-restarts-schedule: {stage: schedule, functions: [_load_optimizer_and_scheduler, _save_checkpoint]}
  a09-sampling-window: {stage: loss, functions: [_compute_loss]}
  b01-never-synchronised: {stage: reduction, functions: [_inner_training_loop]}
  b02-loss-times-accumulation: {stage: loss, functions: [training_step, compute_loss]}
  b03-preference-loss-undivided: {stage: loss, functions: [__init__]}
  b04-offload-drops-gradients: {stage: reduction, functions: [copy_grads_in_partition, async_accumulate_grad_in_cpu_via_gpu]}
  b05-too-many-tokens: {stage: loss, functions: [_get_num_items_in_batch]}
  b12-resume-replays-shuffle: {stage: data, functions: [_inner_training_loop]}
# `source` is a part of the line, for a fault that is one line of the running code.
planted:
  doubled_gradient: {stage: reduction, source: dist.all_reduce(gradients)}
  doubled_gradient_behind_clipping: {stage: reduction, source: dist.all_reduce(gradients)}
  halved_gradient: {stage: backward, source: gradient * factor}
  gradient_off_by_a_hundredth: {stage: backward, source: gradient * factor}
  gradient_off_by_a_thousandth: {stage: backward, source: gradient * factor}
  one_layer_off_by_a_thousandth: {stage: backward, source: gradient * factor}
  one_norm_never_trains: {stage: backward, source: gradient * factor}
  reduced_in_bfloat16: {stage: reduction, source: gradients.bfloat16()}
  unsynchronised: {stage: reduction, source: register_comm_hook}
  loss_not_divided_by_accumulation: {stage: loss, source: loss * run.job.grad_accum}
  tokens_counted_per_rank: {stage: loss}
  reference_drifts: {stage: weights, source: mul_(1.0001}
  step_skipped: {stage: schedule}
  nan_in_second_step: {stage: forward, source: float("nan")}
  cpu_operand: {source: torch.ones(64)}
  resume_forgets_the_optimizer: {stage: optimizer}
  saves_untrained_weights: {stage: weights}
  saves_nothing: {stage: weights}
# What came of each report in first_try.yaml when it was first run. A finding of another bug is a miss.
first_try:
  trl 2468: missed, behind a bug that drops the longest row's last token
  transformers 33413: caught
  transformers 29561: caught
  transformers 36492: caught
  transformers 40799: caught
  transformers 38837: caught
  transformers 35808: caught
  transformers 48167: caught
  transformers 37197: caught
  trl 3068: caught

# Reports that were tried through `check`: the first result, and that of tests/history/test_rehearsing_real_bugs.py.
rehearsed:
  DeepSpeed 6791: [caught, "`export`: zeros"]
  train-llm-from-scratch 32: [caught, "`collectives`: rank left"]
  DeepSpeed 6699: [inconclusive, "The same: the conversion script is missing, which only the log shows"]
  DeepSpeed 7320: ["a false alarm in `export`", "`resume`: data, which is not the reported crash"]
  trl 4416: [an error of samestep's, "`export`: empty, with the torch of its date"]
  peft 2450: ["another crash, from a torch newer than its libraries", "`export`: empty, with the torch of its date"]
  transformers 28270: ["a false alarm in `parity`", "`resume`: AssertionError"]
  Lightning 4504: [a crash from a gap in the virtual devices, "`files`: reads and saves"]
