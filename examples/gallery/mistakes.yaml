description: Mistakes that people make in their own loops. Every case fails.
gpus: 2
matrix:
  command:
    - accelerate launch --multi_gpu --num_processes {gpus} mistakes/accumulation_divided_twice.py
    - torchrun --nproc-per-node {gpus} mistakes/accumulation_of_one_gpu.py
    - torchrun --nproc-per-node {gpus} mistakes/advantages_of_first_rank.py
    - torchrun --nproc-per-node {gpus} mistakes/all_gather_drops_gradients.py
    - torchrun --nproc-per-node {gpus} mistakes/all_ranks_on_one_gpu.py
    - torchrun --nproc-per-node {gpus} mistakes/all_reduce_on_rank_zero.py
    - torchrun --nproc-per-node {gpus} mistakes/clamp_before_all_reduce.py
    - torchrun --nproc-per-node {gpus} mistakes/clip_before_all_reduce.py
    - torchrun --nproc-per-node {gpus} mistakes/context_without_gradient.py
    - accelerate launch --multi_gpu --num_processes {gpus} mistakes/data_sharded_twice.py
    - torchrun --nproc-per-node {gpus} mistakes/forward_bypasses_ddp.py
    - torchrun --nproc-per-node {gpus} mistakes/fsdp_clips_local_shard.py
    - torchrun --nproc-per-node {gpus} mistakes/gradients_summed.py
    - torchrun --nproc-per-node {gpus} mistakes/loss_divided_by_world_size.py
    - torchrun --nproc-per-node {gpus} mistakes/no_distributed_sampler.py
    - torchrun --nproc-per-node {gpus} mistakes/no_set_epoch.py
    - torchrun --nproc-per-node {gpus} mistakes/no_sync_inverted.py
    - accelerate launch --multi_gpu --num_processes {gpus} mistakes/noise_loss_times_ranks.py
    - torchrun --nproc-per-node {gpus} mistakes/only_first_rank_counts.py
    - torchrun --nproc-per-node {gpus} mistakes/optimizer_before_fully_shard.py
    - torchrun --nproc-per-node {gpus} mistakes/optimizer_norm_of_shard.py
    - torchrun --nproc-per-node {gpus} mistakes/optimizer_sums.py
    - torchrun --nproc-per-node {gpus} mistakes/parameter_outside_ddp.py
    - torchrun --nproc-per-node {gpus} mistakes/pipeline_clips_each_stage.py
    - torchrun --nproc-per-node {gpus} mistakes/same_completions.py
    - torchrun --nproc-per-node {gpus} mistakes/same_stream_of_batches.py
    - torchrun --nproc-per-node {gpus} mistakes/sampler_seed_by_rank.py
    - torchrun --nproc-per-node {gpus} mistakes/scheduler_on_rank_zero.py
    - torchrun --nproc-per-node {gpus} mistakes/split_without_seed.py
    - torchrun --nproc-per-node {gpus} mistakes/start_weights_differ.py
    - torchrun --nproc-per-node {gpus} mistakes/stream_repeated_by_workers.py
    - torchrun --nproc-per-node {gpus} mistakes/tensor_parallel_other_rows.py
    - torchrun --nproc-per-node {gpus} mistakes/unfrozen_after_wrapping.py
