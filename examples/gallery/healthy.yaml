description: Correct training scripts of different styles. None has a finding.
gpus: 2
matrix:
  command:
    - accelerate launch --multi_gpu --num_processes {gpus} healthy/accelerate_accumulation.py
    - accelerate launch --multi_gpu --num_processes {gpus} healthy/accelerate_plain.py
    - torchrun --nproc-per-node {gpus} healthy/augmentation_in_workers.py
    - torchrun --nproc-per-node {gpus} healthy/batch_norm.py
    - torchrun --nproc-per-node {gpus} healthy/bf16_scaled_learning_rate.py
    - torchrun --nproc-per-node {gpus} healthy/compressed_reduction.py
    - torchrun --nproc-per-node {gpus} healthy/context_parallel.py
    - torchrun --nproc-per-node {gpus} healthy/contrastive.py
    - torchrun --nproc-per-node {gpus} healthy/data_on_the_gpu.py
    - torchrun --nproc-per-node {gpus} healthy/ddp_accumulation.py
    - torchrun --nproc-per-node {gpus} healthy/ddp_warmup_clipping.py
    - torchrun --nproc-per-node {gpus} healthy/deepspeed_engine.py
    - accelerate launch --multi_gpu --num_processes {gpus} healthy/denoising.py
    - torchrun --nproc-per-node {gpus} healthy/dropout_and_evaluation.py
    - torchrun --nproc-per-node {gpus} healthy/fp16_grad_scaler.py
    - torchrun --nproc-per-node {gpus} healthy/frozen_teacher.py
    - torchrun --nproc-per-node {gpus} healthy/fsdp1.py
    - torchrun --nproc-per-node {gpus} healthy/fsdp2.py
    - torchrun --nproc-per-node {gpus} healthy/gan.py
    - torchrun --nproc-per-node {gpus} healthy/iterable_stream.py
    - torchrun --nproc-per-node {gpus} healthy/manual_all_reduce.py
    - torchrun --nproc-per-node {gpus} healthy/optimizer_reduces.py
    - torchrun --nproc-per-node {gpus} healthy/own_batches.py
    - torchrun --nproc-per-node {gpus} healthy/pipeline.py
    - torchrun --nproc-per-node {gpus} healthy/policy_gradient.py
    - python healthy/spawn.py
    - torchrun --nproc-per-node {gpus} healthy/tensor_parallel.py
    - torchrun --nproc-per-node {gpus} healthy/transformers_trainer.py
    - torchrun --nproc-per-node {gpus} healthy/unequal_rows.py
    - torchrun --nproc-per-node {gpus} healthy/whole_run.py
